//! A job's output. The bytes come through the job's worker, which reads them as the job's owner.
//! Once that worker has left they come from wherever the file is found, as for `xcectl logs`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use axum::http::Method;
use axum::response::{IntoResponse, Response};
use xce_model::JobRef;
use xce_model::fault::FaultKind;
use xce_model::limits::CHUNK_BYTES;
use xce_protocol::message::Stream;
use xceclient::{
    Client, Error, HOST_AWAY_PAUSE, LogSource, OutputPosition, OutputProgress, ReadAhead,
};

use super::job_id;
use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::FieldType;
use crate::field::Location::Query;
use crate::problem::Problem;
use crate::route::{ResponseKind, Route};
use crate::stream::{self, BodySender};

const OFFSET: &str = "xce-offset";

pub fn routes() -> Vec<Route> {
    let fields = [
        job_id(),
        Query.field("stderr", FieldType::Flag, "Standard error, if it has a file of its own"),
        Query.field("follow", FieldType::Flag, "Goes on until the job ends"),
        Query.field("offset", FieldType::U53, "Starts at this byte, as after a disconnect"),
        Query.field("tail", FieldType::U53, "Starts no more than this many bytes before the end"),
        Query.field(
            "member",
            FieldType::U32,
            "In an elastic job, this member's output [default: the first's]",
        ),
    ];
    vec![Route::new(
        (Method::GET, "/v1/jobs/{id}/logs"),
        "Reads a job's output",
        fields,
        ResponseKind::Log,
        logs,
    )]
}

async fn logs(call: Call) -> ApiResult {
    let (client, id, follow) = (&call.client, call.job()?, call.is("follow"));
    let job = client.job(id).await?;
    let mut log = client.log(
        &job,
        if call.is("stderr") { Stream::Stderr } else { Stream::Stdout },
        follow,
    )?;
    if let Some(wanted) = call.number::<u32>("member") {
        let mut members = job.attempts.last().into_iter().flat_map(|attempt| &attempt.members);
        let unknown = || Problem::unusable("member", format!("job {id} has no member {wanted}"));
        log = log.of_member(&job, members.find(|member| member.id == wanted).ok_or_else(unknown)?);
    }
    let may_settle = !follow || job.info.state.has_ended();
    match through_worker(&call, id, log.position(), follow).await {
        Err(away) if away.is(FaultKind::HostAway) && may_settle => {
            Ok(match blocking(client, move |_| log.find_elsewhere(&job)).await? {
                LogSource::Worker(position) => through_worker(&call, id, &position, false).await?,
                LogSource::File(file) => from_disk(&call, Arc::new(file)).await?,
            })
        }
        response => Ok(response?),
    }
}

async fn through_worker(
    call: &Call,
    id: JobRef,
    file: &OutputPosition,
    follow: bool,
) -> xceclient::Result<Response> {
    let (client, mut offset) = (&call.client, call.number("offset").unwrap_or(0));
    if let Some(tail) = call.number::<u64>("tail") {
        offset = offset.max(length(client, file).await?.saturating_sub(tail));
    }
    // The first read is made before the response starts, while a failure can still be a status. A
    // file that has shrunk is read from its start.
    let offset = client.read_output(&file.at(offset, false)).await?.map_or(0, |found| found.offset);
    let body = stream::of_bytes(client, |sink| {
        copy(client.clone(), id, file.at(offset, follow), follow, sink)
    });
    Ok(([(OFFSET, offset.to_string())], body).into_response())
}

async fn from_disk(call: &Call, file: Arc<File>) -> xceclient::Result<Response> {
    let failed = |cause: std::io::Error| Error::System(format!("cannot read the output: {cause}"));
    let (client, measured) = (call.client.clone(), file.clone());
    let length = blocking(&client, move |_| measured.metadata().map_err(failed)).await?.len();
    let asked = call.number("offset").filter(|&offset| offset <= length).unwrap_or(0);
    let start = asked.max(length.saturating_sub(call.number("tail").unwrap_or(length)));
    let body = stream::of_bytes(&call.client, |sink| async move {
        for offset in (start..length).step_by(CHUNK_BYTES) {
            let (file, mut bytes) =
                (file.clone(), vec![0; (length - offset).min(CHUNK_BYTES as u64) as usize]);
            let read =
                move |_| file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(failed);
            sink.send(blocking(&client, read).await?).await;
        }
        Ok(())
    });
    Ok(([(OFFSET, start.to_string())], body).into_response())
}

/// Finds a file's length by bisection, which works because a read from beyond the end is answered
/// from the start.
async fn length(client: &Client, file: &OutputPosition) -> xceclient::Result<u64> {
    let (mut least, mut beyond, mut guess) = (0, None, 0);
    loop {
        let found = client.read_output(&file.at(guess, false)).await?;
        match found.filter(|found| found.offset == guess).map(|found| found.bytes.len()) {
            Some(read) if read < CHUNK_BYTES => return Ok(guess + read as u64),
            Some(read) => least = guess + read as u64,
            None if guess <= least => return Ok(0),
            None => beyond = Some(guess),
        }
        guess = beyond.map_or(least.saturating_mul(2), |beyond: u64| {
            least + beyond.saturating_sub(least) / 2
        });
    }
}

async fn copy(
    client: Client,
    id: JobRef,
    mut position: OutputPosition,
    follow: bool,
    sink: BodySender,
) -> Result<(), Problem> {
    let mut ahead = ReadAhead::default();
    loop {
        let answer = ahead.read(&client, &position).await;
        match ahead.advance(&mut position, answer) {
            Ok(OutputProgress::Bytes(_, bytes)) => sink.send(Vec::from(bytes)).await,
            Ok(OutputProgress::More) => {}
            Ok(OutputProgress::End) => return Ok(()),
            Err(away) if follow && away.is(FaultKind::HostAway) => {
                let job = client.job(id).await?.info;
                if !position.skip_to(job.attempt) && job.state.has_ended() {
                    return Err(away.into());
                }
                tokio::time::sleep(HOST_AWAY_PAUSE).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}
