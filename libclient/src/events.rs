//! Following what happens in the cluster.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use xce_model::event::Event;
use xce_protocol::message::{Query, Reply};

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result, Waker};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EventPage {
    pub events: Vec<Event>,
    /// The number after which the next page starts.
    pub cursor: u64,
    /// The number of the newest event that exists.
    pub newest: u64,
}

impl Client {
    /// Some events after the one numbered `after`, or after the newest. With `wait` and a number,
    /// the answer comes once there is at least one.
    pub fn event_page(&self, after: Option<u64>, wait: bool) -> Pending<EventPage> {
        self.query(
            Query::Events { after, wait },
            expecting!(Reply::Events { events, cursor, newest } => EventPage { events, cursor, newest }),
        )
    }

    /// Every event after the one numbered `after`, or else every one from this call on.
    pub fn events(&self, after: Option<u64>) -> Result<Events> {
        let cursor = match after {
            Some(cursor) => cursor,
            None => self.event_page(None, false).wait()?.cursor,
        };
        let waker = Waker::new()?;
        let page = Some(self.event_page(Some(cursor), true).waking(&waker));
        Ok(Events { client: self.clone(), waker, cursor, page, ready: VecDeque::new() })
    }
}

/// A stream that goes on across a controller's restart, and after an error. A reader that falls
/// behind what the controller keeps sees a gap in the sequence numbers.
///
/// Its descriptor is readable for as long as [`Self::try_next`] may have something.
pub struct Events {
    client: Client,
    waker: Waker,
    cursor: u64,
    page: Option<Pending<EventPage>>,
    ready: VecDeque<Event>,
}

impl Events {
    /// The next event, if one has arrived. It never blocks.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        while self.ready.is_empty() {
            self.waker.clear();
            let ask = || self.client.event_page(Some(self.cursor), true).waking(&self.waker);
            let Some(answer) = self.page.get_or_insert_with(ask).try_take() else {
                return Ok(None);
            };
            // The next page is asked for by a later call, which the descriptor must bring about.
            self.waker.wake();
            self.page = None;
            let page = answer?;
            (self.cursor, self.ready) = (page.cursor, page.events.into());
        }
        Ok(self.ready.pop_front())
    }

    pub fn wait(&mut self) -> Result<Event> {
        loop {
            match self.try_next()? {
                Some(event) => return Ok(event),
                None => self.waker.wait(None),
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}
