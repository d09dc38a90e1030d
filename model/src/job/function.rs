//! Jobs that call a function in a shared object, and what their calls give back.

use std::time::Duration;

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::{Ending, Exit, Outcome, Reason};
use crate::units::Size;
use crate::{AttemptId, Invalid, Timestamp, invalid};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    /// The path of the shared object, relative to the job's folder unless it is absolute.
    pub library: BString,
    pub symbol: BString,
}

impl Function {
    /// Reads `LIBRARY:SYMBOL`.
    pub fn parse(text: &[u8]) -> Result<Self, Invalid> {
        let (library, symbol) = text.trim_ascii().rsplit_once_str(":").unwrap_or_default();
        let function = Self { library: library.into(), symbol: symbol.into() };
        function.check().map(|()| function)
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.library.is_empty() || self.symbol.is_empty() {
            return Err(invalid!("write it as LIBRARY:SYMBOL, such as ./libf.so:square"));
        }
        [&self.library, &self.symbol]
            .into_iter()
            .try_for_each(|part| super::spec::plain(part, crate::limits::LABEL_BYTES))
    }
}

impl std::fmt::Display for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.library, self.symbol)
    }
}

/// What an attempt of a function adds to its [`Outcome`].
///
/// A call can take less time than a message about it. So an attempt takes a batch of prefetched
/// elements with it, whose first attempts run in its slot and are reported with it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calls {
    /// The bytes that the attempt's own call returned.
    pub result: BString,
    /// The other calls of the batch that have returned, in order. Workers' journals hold this field
    /// by name.
    pub followers: Vec<FinishedCall>,
    /// The index of the batch's call that is still running, and has taken over the slot as an
    /// ordinary attempt.
    pub successor: Option<u32>,
}

impl Calls {
    /// About how many bytes the results take in a message.
    pub fn weight(&self) -> usize {
        let followers =
            self.followers.iter().map(|call| size_of::<FinishedCall>() + call.result.len());
        self.result.len() + followers.sum::<usize>()
    }
}

impl Outcome {
    /// The call that has taken over the slot of `attempt`, whose outcome this is.
    pub fn successor_of(&self, attempt: AttemptId) -> Option<AttemptId> {
        Some(AttemptId { index: self.calls.as_ref()?.successor?, number: 1, ..attempt })
    }
}

/// A call that has returned.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinishedCall {
    pub index: u32,
    pub code: u8,
    pub ended_at: Timestamp,
    pub run_time: Duration,
    pub cpu_time: Duration,
    pub result: BString,
}

impl FinishedCall {
    /// The outcome that the call would have if it were reported alone. Calls share one process, and
    /// so share its `peak_mem`.
    pub fn into_outcome(self, peak_mem: Size) -> Outcome {
        Outcome {
            exit: Some(Exit::Code(self.code)),
            run_time: self.run_time,
            cpu_time: self.cpu_time,
            peak_mem,
            calls: Some(Box::new(Calls { result: self.result, ..Calls::default() })),
            ..Outcome::bare(Ending::Finished, self.ended_at)
        }
    }
}

/// What an element's latest call returned.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallResult {
    /// The element's index, if the job is an array.
    pub index: Option<u32>,
    pub code: u8,
    pub bytes: BString,
}

/// An element that has ended for good. A job that is not an array has the index 0.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndedCall {
    pub index: u32,
    pub end: CallEnd,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallEnd {
    Returned {
        code: u8,
        bytes: BString,
    },
    /// The call crashed, was stopped, or never started.
    NoResult(Reason),
}
