//! What must hold for any bytes at all, for each parser that XCE has of its own. The seeded test
//! beside this file and the fuzzers in `.fuzz/` both call these.

use xce_model::Invalid;
use xce_model::job::{JobOption, JobScript, JobSpec, Layout, OPTIONS, check_submission};
use xce_model::limits::NAME_BYTES;
use xce_protocol::codec;
use xce_protocol::message::{Opcode, Request};
use xce_protocol::net::{Frame, FrameKind, HEADER_BYTES, Outgoing};
use xce_scheduler::replay::{Trace, replay, summarise};

fn assert_inert(error: &Invalid) {
    assert!(!error.0.chars().any(char::is_control), "{error:?}");
}

/// The length in the header is put right, as hardly any change would get past it.
pub fn frames(bytes: &[u8]) {
    let _ = Frame::parse(bytes);
    let Some(length) = bytes.len().checked_sub(HEADER_BYTES) else { return };
    let bytes = [&(length as u32).to_le_bytes(), &bytes[4..]].concat();
    let Ok(Some((frame, used))) = Frame::parse(&bytes) else { return };
    assert_eq!(used, bytes.len());
    match frame.kind {
        FrameKind::Answer => drop(frame.answer()),
        FrameKind::Order => drop(frame.order()),
        FrameKind::Request(number) => {
            let decode = |body| Request::decode(Opcode::from_number(number)?, body).ok();
            let Some(request) = decode(&frame.body) else { return };
            let sent = Outgoing::request(1, &request).unwrap();
            assert_eq!(decode(&sent.as_bytes()[HEADER_BYTES..]).as_ref(), Some(&request));
            if let Request::JobSub(submission) = request {
                let _ = (check_submission(&submission.jobs), submission.environment.check());
                submission.jobs.iter().for_each(job);
            }
        }
    }
}

/// A job that passes its checks can be laid out, stored and read back.
fn job(spec: &JobSpec) {
    if spec.check().is_ok() {
        let layout = Layout::of(&spec.options).unwrap();
        assert!(layout.is_none_or(|layout| layout.least_tasks() <= layout.most_tasks()));
        assert_eq!(codec::decode(&codec::encode(spec)).as_ref(), Ok(spec));
    }
}

/// Each line is an option: a byte that picks it, and its value.
pub fn options(bytes: &[u8]) {
    let mut spec = JobSpec::command(["true"]).unwrap();
    spec.options.set(JobOption::Cwd("/".into()));
    for (pick, value) in bytes.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first).take(8)
    {
        match OPTIONS[usize::from(*pick) % OPTIONS.len()].parse(Some(value)) {
            Ok(option) => spec.options.set(option),
            Err(error) => assert_inert(&error),
        }
    }
    job(&spec);
}

pub fn directives(bytes: &[u8]) {
    match JobScript::read("script", bytes) {
        Ok(script) => {
            xce_slurm::sbatch::read_directives(&script.text);
            job(&JobSpec::script(script, ["script"]).unwrap());
        }
        Err(error) => assert_inert(&error),
    }
}

pub fn host_lists(bytes: &[u8]) {
    use xce_model::hostlist::{compress, expand};
    match expand(&String::from_utf8_lossy(bytes)) {
        Ok(hosts) => {
            assert!(hosts.iter().all(|host| host.len() <= NAME_BYTES));
            assert_eq!(expand(&compress(&hosts)), Ok(hosts));
        }
        Err(error) => assert_inert(&error),
    }
}

/// One request never gets more than one line.
pub fn pmi(bytes: &[u8]) {
    use xce_worker::parsers::{Pmi, Response};
    let mut pmi = Pmi::new("k".into(), 2, None);
    for line in bytes.split(|&byte| byte == b'\n') {
        if let Response::Line(reply) = pmi.respond(line) {
            assert_eq!(reply.iter().position(|&byte| byte == b'\n'), Some(reply.len() - 1));
        }
    }
}

/// Every job that fits is run, and none before it was submitted.
pub fn traces(bytes: &[u8]) {
    const CPUS: u32 = 64;
    match Trace::parse("trace", bytes) {
        Ok(trace) => {
            let runs = replay(&trace, CPUS, Default::default());
            assert_eq!(runs.len(), trace.jobs.iter().filter(|job| job.cpus <= CPUS).count());
            assert!(runs.iter().all(|run| run.submit <= run.start && run.start <= run.end));
            summarise(&runs, CPUS);
        }
        Err(error) => assert_inert(&error),
    }
}
