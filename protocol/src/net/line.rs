//! A blocking connection to one controller, for a question or two.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rustls::ClientConfig;

use super::{Link, LinkError, Outgoing};
use crate::message::{Answer, Request};

/// Sends the requests, and returns the answer to the last, or the first refusal of the connection.
pub fn ask(
    address: SocketAddr,
    tls: &Arc<ClientConfig>,
    requests: &[Request],
    patience: Duration,
) -> Result<Answer, LinkError> {
    let deadline = Instant::now() + patience;
    let (mut link, mut poll) = (Link::dial(address, tls.clone())?, Poll::new()?);
    link.register(poll.registry(), Token(0))?;
    for (id, request) in (1..).zip(requests) {
        link.send(&Outgoing::request(id, request).map_err(LinkError::Oversized)?);
    }
    loop {
        while let Some(frame) = link.receive()? {
            let answer: Answer = frame.answer().map_err(std::io::Error::other)?;
            let is_sent_away = matches!(answer, Err(_) | Ok(crate::message::Reply::Redirect(_)));
            if is_sent_away || frame.id as usize == requests.len() {
                return Ok(answer);
            }
        }
        link.flush()?;
        let left = deadline.checked_duration_since(Instant::now());
        let left = left.ok_or(std::io::Error::from(std::io::ErrorKind::TimedOut))?;
        match poll.poll(&mut Events::with_capacity(1), Some(left)) {
            Err(error) if error.kind() != std::io::ErrorKind::Interrupted => {
                return Err(error.into());
            }
            _ => {}
        }
    }
}
