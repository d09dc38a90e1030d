//! Responses that go on, for as long as their reader stays and their token holds.

use std::pin::pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::select;
use tokio::sync::mpsc;
use xce_model::Timestamp;
use xce_model::json::{ToJson, compact};
use xceclient::Client;

use crate::auth::authenticate;
use crate::problem::Problem;

/// How often each stream's token is checked again, and a quiet stream shows that it is there.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// A line that readers of server-sent events ignore.
const COMMENT: &[u8] = b":\n\n";

/// The sending end of a response. It buffers one piece, so a slow reader holds up its own stream
/// and no other.
#[derive(Clone)]
pub struct BodySender(mpsc::Sender<Result<Bytes, Problem>>);

impl BodySender {
    /// Sends a piece. A failure is ignored: the reader has gone, and the stream's task is about to
    /// be dropped.
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        let _ = self.0.send(Ok(bytes.into())).await;
    }
}

/// One server-sent event. JSON on one line cannot be taken for a field of the stream.
pub fn event(name: Option<&str>, id: Option<u64>, data: &impl ToJson) -> String {
    let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
    let id = id.map(|id| format!("id: {id}\n")).unwrap_or_default();
    format!("{name}{id}data: {}\n\n", compact(data))
}

/// A response of server-sent events. A failure becomes the last event, named `error`.
pub fn of_events<F>(client: &Client, produce: impl FnOnce(BodySender) -> F) -> Response
where
    F: Future<Output = Result<(), Problem>> + Send + 'static,
{
    let pieces = start(client, Some(COMMENT), produce);
    let body = body(pieces, |problem| Ok(event(Some("error"), None, &problem).into()));
    // `x-accel-buffering` keeps nginx from holding events back.
    ([("content-type", "text/event-stream"), ("x-accel-buffering", "no")], body).into_response()
}

/// A response of plain bytes. A failure cuts the response off, so that it cannot pass for complete.
pub fn of_bytes<F>(client: &Client, produce: impl FnOnce(BodySender) -> F) -> Response
where
    F: Future<Output = Result<(), Problem>> + Send + 'static,
{
    let body = body(start(client, None, produce), |problem| Err(problem.message));
    ([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response()
}

type Pieces = mpsc::Receiver<Result<Bytes, Problem>>;

fn body(mut pieces: Pieces, failure: fn(Problem) -> Result<Bytes, String>) -> Body {
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|piece| piece.map(|piece| piece.or_else(failure)))
    }))
}

fn start<F>(
    client: &Client,
    filler: Option<&'static [u8]>,
    produce: impl FnOnce(BodySender) -> F,
) -> Pieces
where
    F: Future<Output = Result<(), Problem>> + Send + 'static,
{
    let (sender, pieces) = mpsc::channel(1);
    let (producing, client) = (produce(BodySender(sender.clone())), client.clone());
    tokio::spawn(async move {
        let guarding = async {
            loop {
                // All streams are checked at the same moment, which the controller takes in one go.
                let interval = CHECK_INTERVAL.as_micros() as u64;
                tokio::time::sleep(Duration::from_micros(interval - Timestamp::now().0 % interval))
                    .await;
                if let Some(filler) = filler {
                    let _ = sender.try_send(Ok(Bytes::from_static(filler)));
                }
                // Only a refusal ends the stream. An absent controller says nothing about the
                // token.
                if let Err(problem) = authenticate(&client).await
                    && problem.status == StatusCode::UNAUTHORIZED
                {
                    return Err(problem);
                }
            }
        };
        let outcome = async { select(pin!(producing), pin!(guarding)).await.factor_first().0 };
        let telling = async {
            if let Err(problem) = outcome.await {
                let _ = sender.send(Err(problem)).await;
            }
        };
        select(pin!(telling), pin!(sender.closed())).await;
    });
    pieces
}
