//! `--mem auto`: a job's memory, sized by the peaks of earlier jobs of its kind.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::units::Size;

const MIB: u64 = 1 << 20;

/// The bounds within which XCE chooses the memory of each task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AutoMem {
    /// The `MAX` of `auto:MAX`.
    pub most: Option<Size>,
    /// The controller raises this for an element that has run out of memory.
    pub least: Size,
}

impl AutoMem {
    /// The request for a first attempt. `first_guess` serves if there is neither an estimate nor a
    /// `MAX`.
    pub fn request(self, estimate: Option<Size>, first_guess: Size) -> Size {
        self.bounded(estimate.or(self.most).unwrap_or(first_guess))
    }

    /// The request after an attempt that ran out with `had`, under `--mem-growth` in percent.
    /// Without that, a job goes straight to its `MAX`, and so runs at most twice.
    pub fn after_running_out(self, had: Size, growth: Option<u32>) -> Size {
        match (growth, self.most) {
            (None, Some(most)) => most,
            _ => self.bounded(Size(had.0.saturating_mul(growth.unwrap_or(200).into()) / 100)),
        }
    }

    fn bounded(self, size: Size) -> Size {
        self.most.map_or(size, |most| size.min(most))
    }
}

impl fmt::Display for AutoMem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.most {
            Some(most) => write!(f, "auto:{}", super::spelling::exact(most)),
            None => f.write_str("auto"),
        }
    }
}

/// The latest peaks of one kind of task, in mebibytes, newest last.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peaks(VecDeque<u32>);

impl Peaks {
    const KEPT: usize = 100;
    /// Small programs vary by about as much as large ones do, which a margin in percent would miss.
    const SLACK_MIB: u64 = 64;

    pub fn note(&mut self, peak: Size) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(peak.0.div_ceil(MIB).try_into().unwrap_or(u32::MAX));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The highest peak, with a margin of 5% and of one part in as many as there are peaks. The
    /// chance that the next peak beats all of `n` is about `1 / n`, so the margin falls with it.
    pub fn estimate(&self) -> Option<Size> {
        let highest = u64::from(*self.0.iter().max()?);
        let margin = highest / 20 + highest / self.count() as u64 + Self::SLACK_MIB;
        Some(Size((highest + margin) * MIB))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_falls_with_experience_and_an_old_peak_is_forgotten() {
        let mut peaks = Peaks::default();
        assert_eq!(peaks.estimate(), None);
        peaks.note(Size(8000 * MIB));
        assert_eq!(peaks.estimate(), Some(Size(16_464 * MIB)));
        for _ in 0..99 {
            peaks.note(Size(1000 * MIB));
        }
        assert_eq!(peaks.estimate(), Some(Size(8544 * MIB)));
        peaks.note(Size(1000 * MIB));
        assert_eq!(peaks.estimate(), Some(Size(1124 * MIB)));
    }

    #[test]
    fn no_request_is_above_max() {
        let (open, capped) = (AutoMem::default(), AutoMem { most: Some(Size(50)), least: Size(0) });
        assert_eq!([open, capped].map(|it| it.request(None, Size(7)).0), [7, 50]);
        assert_eq!([open, capped].map(|it| it.request(Some(Size(60)), Size(7)).0), [60, 50]);
        assert_eq!([open, capped].map(|it| it.after_running_out(Size(10), None).0), [20, 50]);
        assert_eq!([open, capped].map(|it| it.after_running_out(Size(20), Some(300)).0), [60, 50]);
    }
}
