//! Messages about jobs, through a mailer, a command and a webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::{Cluster, assert_has, gate, until};

const TO_A_FILE: &str = "[notify]\ncommand = 'cat >> messages'\n";

fn messages(cluster: &Cluster, count: usize) -> Vec<Value> {
    let lines = cluster.wait_for_lines("messages", count);
    lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The subjects of all messages so far. A user's messages come in order, so one about a further job shows that
/// no other is on its way.
fn all_subjects(cluster: &Cluster) -> Vec<String> {
    let last = cluster.submit("--notify end --name last", "true");
    until("the last message is out", || {
        cluster.read("messages").contains(&format!("Job {last} (last)"))
    });
    let mut subjects = Vec::from_iter(
        messages(cluster, 1).iter().map(|it| it["subject"].as_str().unwrap().to_owned()),
    );
    subjects.pop();
    subjects
}

#[test]
fn mail_has_the_reason_the_use_and_the_end_of_the_log_and_goes_to_no_stranger() {
    let cluster = Cluster::with_cpus(
        1,
        "[notify]\nsendmail = './sendmail'\nfrom = 'xce@lab.example'\ndomain = 'lab.example'",
    );
    cluster.write("sendmail", "#!/bin/sh\ncat > mail; echo \"$@\" >> arguments\n");
    std::fs::set_permissions(cluster.path("sendmail"), PermissionsExt::from_mode(0o755)).unwrap();
    for stranger in
        ["x@elsewhere.example", "postmaster", "x%elsewhere.example@lab.example", "-oQ/tmp"]
    {
        assert_has(
            &cluster.fails(&format!("submit --notify-to={stranger} -- true")),
            "--notify-to",
        );
    }
    let held = cluster.submit("--hold", "true");
    assert_has(
        &cluster.fails(&format!("update {held} --notify-to x@elsewhere.example")),
        "only to",
    );

    let options = "--name 'a\nBcc: x@elsewhere.example' --mem 100M --time 1h --notify fail --notify-to cy@lab.example";
    cluster.submit(options, "seq 100000; printf '.\\nno such \\033[2Jfile\\n' >&2; exit 3");
    assert_eq!(cluster.wait_for_lines("arguments", 1), ["-i -f xce@lab.example -- cy@lab.example"]);
    let mail = cluster.read("mail").replace("=\n", "");
    let (headers, body) = mail.split_once("\n\n").unwrap();
    assert!(!headers.contains("\nBcc"), "{headers}");
    assert_has(&headers.replace("\n\t", " ").replace("\n ", " "), "[XCE] Job 2 (a\\nBcc:");
    for part in [
        "failed: exited with code 3",
        " of 1h\n",
        " of 100M\n",
        "100000\n.\nno such \\u{1b}[2Jfile\n",
    ] {
        assert_has(body, part);
    }
    assert!(!body.contains("99900"));
}

#[test]
fn each_event_is_told_only_to_those_who_asked() {
    let queues =
        "[[queue]]\nname = 'low'\n[[queue]]\nname = 'high'\npriority = 1\npreempt = 'requeue'\n";
    let cluster = Cluster::with_cpus(1, &format!("{queues}{TO_A_FILE}"));
    cluster.done(cluster.submit("--notify fail", "true"));
    cluster.ended(cluster.submit("--notify timeout,end --time 100ms", "sleep 1000"));
    let low = cluster
        .submit("--name low --notify start,preempt,end", &format!("echo up; {}", gate("go")));
    cluster.wait_for_lines("xce-3.out", 1);
    cluster.done(cluster.submit("--queue high", "touch go"));
    cluster.done(low);
    cluster.ok(&format!("cancel {}", cluster.submit("--hold --notify fail", "true")));
    assert_eq!(
        all_subjects(&cluster),
        [
            "Job 2 (sh) timed out: reached its time limit of 100ms",
            "Job 3 (low) has started",
            "Job 3 (low) was preempted: made way for a higher queue",
            "Job 3 (low) has started",
            "Job 3 (low) is done: exited with code 0",
            "Job 5 (sh) was cancelled",
        ]
    );
}

#[test]
fn an_array_and_a_workflow_each_send_one_summary() {
    let cluster = Cluster::with_cpus(2, TO_A_FILE);
    cluster.ended(cluster.submit(
        "--array 1-30 --name sweep --notify all",
        "echo at $XCE_ARRAY_INDEX; test $XCE_ARRAY_INDEX != 7",
    ));
    cluster.write(
        "flow.toml",
        "[[step]]\nname = 'split'\nrun = 'mkdir -p parts; touch parts/a parts/b'\noutputs = ['parts/']\n\
         [[step]]\nname = 'use'\neach = 'parts/*'\nrun = 'echo saw {item} >&2; test {item} = parts/a'\n",
    );
    cluster.fails("flow run flow.toml --keep-going --notify end");
    let subjects = all_subjects(&cluster);
    assert_has(&subjects[0], "(sweep) has started");
    assert_eq!(
        subjects[1..],
        [
            "Array 1 (sweep) failed: 29 done, 1 failed",
            "Workflow flow (run 2) failed: 2 done, 1 failed"
        ]
    );
    let logs = Vec::from_iter(messages(&cluster, 3).into_iter().map(|it| it["log"].clone()));
    assert_eq!(logs[1], "at 7\n");
    assert_has(logs[2].as_str().unwrap(), "saw parts/b\n");
}

#[test]
fn a_stuck_or_failing_command_delays_no_job_and_a_crash_loses_no_message() {
    let command = format!("echo >> tries; {}; test -e works && cat >> messages", gate("go"));
    let mut cluster =
        Cluster::with_cpus(1, &format!("[notify]\ncommand = '{command}'\ntimeout = '10m'"));
    cluster.done(cluster.submit("--notify end", "true"));
    cluster.wait_for_lines("tries", 1);
    cluster.done(cluster.submit("--notify end", "true"));
    cluster.crash_and_restart();
    cluster.touch("go");
    cluster.wait_for_lines("tries", 3);
    cluster.touch("works");
    assert_eq!(
        all_subjects(&cluster),
        [1, 2].map(|id| format!("Job {id} (sh) is done: exited with code 0"))
    );
}

#[test]
fn the_webhook_gets_text_that_a_chat_cannot_take_for_a_mention() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let cluster = Cluster::with_cpus(
        1,
        &format!("[notify]\nwebhook = 'http://{}/secret'", listener.local_addr().unwrap()),
    );
    cluster.submit(r#"--notify end --name '<!channel> "\ @all'"#, "echo private");
    let mut request = BufReader::new(listener.accept().unwrap().0);
    let head = Vec::from_iter(
        request.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
    );
    assert_eq!(head[0], "POST /secret HTTP/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
    let message: Value =
        serde_json::from_reader(request.by_ref().take(length.parse().unwrap())).unwrap();
    request.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    assert_eq!(
        (&message["job"]["name"], &message["log"]),
        (&r#"<!channel> "\ @all"#.into(), &"private\n".into())
    );
    let text = message["text"].as_str().unwrap();
    assert!(
        text.contains("&lt;!channel&gt;") && !text.contains("@all") && !text.contains("private"),
        "{text}"
    );
}

#[test]
fn a_site_that_sends_nothing_says_so() {
    let cluster = Cluster::without_workers("[notify]\nsendmail = ''");
    assert_has(
        &cluster.run("submit --hold --notify end -- true").stderr,
        "no message will be sent",
    );
}
