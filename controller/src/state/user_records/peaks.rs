//! The peaks of memory of one user's recent jobs, by kind.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::job::Peaks;
use xce_model::units::Size;
use xce_model::{BStr, BString};

/// With this many kinds, the half that has gone longest without a job is forgotten.
const MOST_KINDS: usize = 1024;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PeaksByKind {
    /// Each kind's peaks, with the value of `noted` at its latest.
    kinds: OrdMap<BString, (u64, Peaks)>,
    noted: u64,
}

impl PeaksByKind {
    pub fn estimate(&self, kind: &BStr) -> Option<Size> {
        self.kinds.get(kind)?.1.estimate()
    }

    pub fn note(&mut self, kind: &BStr, peak: Size) {
        if self.kinds.len() == MOST_KINDS && !self.kinds.contains_key(kind) {
            self.forget_older_half();
        }
        self.noted += 1;
        let (latest, peaks) = self.kinds.entry(kind.into()).or_default();
        *latest = self.noted;
        peaks.note(peak);
    }

    fn forget_older_half(&mut self) {
        let mut by_age =
            Vec::from_iter(self.kinds.iter().map(|(kind, (latest, _))| (*latest, kind.clone())));
        by_age.sort_unstable();
        for (_, kind) in &by_age[..MOST_KINDS / 2] {
            self.kinds.remove(kind);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_in_use_outlasts_any_number_of_names_that_are_used_once() {
        let mut peaks = PeaksByKind::default();
        for number in 0..5000 {
            peaks.note(format!("once{number}").as_str().into(), Size(1));
            if number % 400 == 0 {
                peaks.note("daily".into(), Size(1 << 30));
            }
        }
        assert!(peaks.kinds.len() <= MOST_KINDS);
        assert_eq!(peaks.kinds[BStr::new("daily")].1.count(), 13);
        assert_eq!(peaks.estimate("once0".into()), None);
    }
}
