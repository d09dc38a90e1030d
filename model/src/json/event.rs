//! The JSON view of the cluster's events.

use schemars::JsonSchema;
use serde::Serialize;

use super::job::{JobIdView, ReasonView, StateName, own_exit_code, signal_number};
use super::view::{Time, ToJson};
use crate::event::{Event, EventKind};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Event")]
pub struct EventView<'a> {
    sequence: u64,
    at: Time,
    kind: &'static str,
    #[serde(flatten)]
    job: Option<JobIdView>,
    #[serde(flatten)]
    details: Option<EventDetails<'a>>,
}

impl ToJson for Event {
    type View<'a> = EventView<'a>;

    fn view(&self) -> Self::View<'_> {
        EventView {
            sequence: self.sequence,
            at: self.at.view(),
            kind: self.kind.name(),
            job: self.kind.job().view(),
            details: EventDetails::of(&self.kind),
        }
    }
}

// The fields that only some kinds of event have.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EventDetails<'a> {
    Submitted { user: &'a str, queue: &'a str },
    Started { attempt: u32, host: &'a str },
    Ended { state: StateName, exit_code: Option<u8>, signal: Option<u8>, reason: ReasonView<'a> },
    Requeued { reason: ReasonView<'a> },
    Host { host: &'a str, state: &'static str, reason: Option<&'a str> },
    Queue { queue: &'a str, open: bool, active: bool },
    Resized { generation: u32, size: u32, kept: u32 },
    Leader { leader: &'a str },
    Administered { user: &'a str, action: &'a str },
}

impl<'a> EventDetails<'a> {
    fn of(kind: &'a EventKind) -> Option<Self> {
        Some(match kind {
            EventKind::Submitted { user, queue, .. } => Self::Submitted { user, queue },
            EventKind::Started { attempt, host, .. } => Self::Started { attempt: *attempt, host },
            EventKind::Ended { state, exit, reason, .. } => Self::Ended {
                state: state.view(),
                exit_code: own_exit_code(*exit, Some(reason)),
                signal: signal_number(*exit),
                reason: reason.view(),
            },
            EventKind::Requeued { reason, .. } => Self::Requeued { reason: reason.view() },
            EventKind::Host { name, state, reason } => {
                Self::Host { host: name, state: state.name(), reason: reason.as_deref() }
            }
            EventKind::Queue { name, open, active } => {
                Self::Queue { queue: name, open: *open, active: *active }
            }
            &EventKind::Resized { generation, size, kept, .. } => {
                Self::Resized { generation, size, kept }
            }
            EventKind::Leader { name } => Self::Leader { leader: name },
            EventKind::Administered { user, action } => Self::Administered { user, action },
            _ => return None,
        })
    }
}
