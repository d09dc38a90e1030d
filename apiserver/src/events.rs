//! One watch on the controller's events, fanned out to every stream.
//!
//! Each batch is turned into text once. A stream is only a cursor: it takes what follows from the
//! batches that are kept, and asks the controller itself only while it is further behind.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use axum::body::Bytes;
use futures_util::future::{Either, select};
use serde_json::json;
use tokio::sync::{Notify, watch};
use xce_model::event::Event;
use xceclient::Client;

use crate::problem::Problem;
use crate::stream::{self, BodySender};

const RECENT_BYTES: usize = 32 << 20;
/// The least time between two requests, so that a burst costs the controller a few large ones.
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct EventFeed {
    recent: watch::Sender<RecentEvents>,
    wanted: Notify,
}

/// Batches that follow each other without a gap.
#[derive(Default)]
struct RecentEvents {
    batches: VecDeque<Batch>,
    bytes: usize,
    /// The number of the last event, while the watch runs.
    newest: Option<u64>,
}

struct Batch {
    /// The number of the event before the batch's first.
    after: u64,
    text: Bytes,
    /// Where in the text each event starts.
    starts: Vec<usize>,
}

impl Batch {
    fn of(events: &[Event]) -> Option<Self> {
        let (mut text, mut starts) = (String::new(), Vec::new());
        for event in events {
            starts.push(text.len());
            text += &stream::event(None, Some(event.sequence), event);
        }
        Some(Self { after: events.first()?.sequence.saturating_sub(1), text: text.into(), starts })
    }

    fn last(&self) -> u64 {
        self.after + self.starts.len() as u64
    }
}

impl RecentEvents {
    fn push(&mut self, batch: Batch) {
        if self.newest != Some(batch.after) {
            *self = Self::default();
        }
        (self.newest, self.bytes) = (Some(batch.last()), self.bytes + batch.text.len());
        self.batches.push_back(batch);
        while self.bytes > RECENT_BYTES
            && let Some(oldest) = self.batches.pop_front()
        {
            self.bytes -= oldest.text.len();
        }
    }

    /// Some of the events that follow `cursor`, and the number of the last of them.
    fn after(&self, cursor: u64) -> Option<(Bytes, u64)> {
        let batch = self.batches.get(self.batches.partition_point(|it| it.last() <= cursor))?;
        let start = batch.starts.get(usize::try_from(cursor.checked_sub(batch.after)?).ok()?)?;
        Some((batch.text.slice(start..), batch.last()))
    }
}

impl EventFeed {
    /// Fetches the controller's events for as long as any stream is open.
    pub async fn follow(&self, client: Client) {
        loop {
            while self.recent.is_closed() {
                self.wanted.notified().await;
            }
            let cursor = self.recent.borrow().newest;
            let (page, unwanted) = (client.event_page(cursor, true), pin!(self.recent.closed()));
            let is_behind = match select(page, unwanted).await {
                Either::Left((Ok(page), _)) => {
                    let batch = Batch::of(&page.events);
                    self.recent.send_modify(|recent| match batch {
                        Some(batch) => recent.push(batch),
                        None => {
                            *recent = RecentEvents {
                                newest: Some(page.cursor),
                                ..RecentEvents::default()
                            }
                        }
                    });
                    cursor.is_none() || page.cursor < page.newest
                }
                Either::Left((Err(_), _)) => false,
                Either::Right(_) => {
                    self.recent.send_replace(RecentEvents::default());
                    true
                }
            };
            if !is_behind {
                tokio::time::sleep(REQUEST_INTERVAL).await;
            }
        }
    }

    /// Sends the events after `cursor`, up to `last` or for ever. `client` is the reader's own.
    pub async fn relay(
        &self,
        client: Client,
        mut cursor: u64,
        last: Option<u64>,
        sink: BodySender,
    ) -> Result<(), Problem> {
        let mut recent = self.recent.subscribe();
        self.wanted.notify_one();
        // The first id gives a reader that is cut off before any event a place to resume from.
        sink.send(format!("retry: 1000\nid: {cursor}\n\n")).await;
        while last.is_none_or(|last| cursor < last) {
            let has_more =
                |recent: &RecentEvents| recent.newest.is_some_and(|newest| newest > cursor);
            let shared =
                recent.wait_for(has_more).await.ok().and_then(|recent| recent.after(cursor));
            if let Some((text, newest)) = shared {
                sink.send(text).await;
                cursor = newest;
                continue;
            }
            let page = client.event_page(Some(cursor), false).await?;
            let batch = Batch::of(&page.events);
            let resumes_after = batch.as_ref().map_or(page.cursor, |batch| batch.after);
            if resumes_after != cursor {
                sink.send(gap(cursor, resumes_after)).await;
            }
            sink.send(batch.map(|batch| batch.text).unwrap_or_default()).await;
            cursor = page.cursor;
        }
        Ok(())
    }
}

/// The event that tells a reader that the stream skips from the event `from` to the one after `to`.
pub fn gap(from: u64, to: u64) -> String {
    stream::event(Some("gap"), Some(to), &json!({ "from": from, "to": to }))
}

#[cfg(test)]
mod tests {
    use xce_model::Timestamp;
    use xce_model::event::EventKind;

    use super::*;

    fn batch(numbers: std::ops::RangeInclusive<u64>) -> Batch {
        let event = |sequence| Event { sequence, at: Timestamp(0), kind: EventKind::Configured };
        Batch::of(&Vec::from_iter(numbers.map(event))).unwrap()
    }

    #[test]
    fn a_cursor_finds_its_place_inside_a_batch_or_finds_nothing() {
        let mut recent = RecentEvents::default();
        recent.push(batch(5..=7));
        recent.push(batch(8..=9));
        let found = |recent: &RecentEvents, cursor| {
            let (text, last) = recent.after(cursor)?;
            Some((String::from_utf8_lossy(&text).lines().next()?.to_owned(), last))
        };
        assert_eq!(found(&recent, 3), None);
        assert_eq!(found(&recent, 4), Some(("id: 5".into(), 7)));
        assert_eq!(found(&recent, 6), Some(("id: 7".into(), 7)));
        assert_eq!(found(&recent, 7), Some(("id: 8".into(), 9)));
        assert_eq!(found(&recent, 9), None);
        recent.push(batch(20..=21));
        assert_eq!(found(&recent, 7), None, "what lies before a gap is dropped");
    }
}
