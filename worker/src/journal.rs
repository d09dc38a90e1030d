//! What has started and how it ended, for a daemon that was not there to hear it.
//!
//! Shepherds append JSON lines to shared segments. Nothing is synced: the page cache outlives any
//! process, and after a reboot the journal is not trusted. All records of one launch go into one
//! segment, which is deleted once the controller has acknowledged the end of every attempt in it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xce_model::job::Outcome;
use xce_model::{AttemptId, IndexSet, Timestamp};

use crate::account::privileged;
use crate::processes::UniquePid;
use crate::shepherd_id::ShepherdId;

/// The end of a segment's file name, which holds the format's version.
const SUFFIX: &str = ".v1.jsonl";
const LAUNCHES_PER_SEGMENT: usize = 1024;
/// A segment of this size takes no more launches, since functions' results can be large.
const BYTES_PER_SEGMENT: u64 = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Segment(u64);

impl Segment {
    fn path(self, folder: &Path) -> PathBuf {
        folder.join(format!("{}{SUFFIX}", self.0))
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// The attempt is about to run. The record replaces an earlier launch that was handed back.
    Started {
        attempt: AttemptId,
        at: Timestamp,
        shepherd: ShepherdId,
        cpus: Vec<usize>,
        /// The version of the channel that the shepherd speaks. The first release wrote none.
        #[serde(default)]
        channel: u16,
        /// The bytes of memory that the attempt has claimed.
        #[serde(default)]
        claim: u64,
    },
    /// A process has started: the job, or a command that runs before or after it.
    Spawned {
        attempt: AttemptId,
        process: UniquePid,
    },
    Ended {
        attempt: AttemptId,
        outcome: Outcome,
        fault: Option<String>,
    },
    /// The controller has acknowledged these attempts' ends. Only the daemon writes this record.
    Acknowledged(Vec<AttemptId>),
    /// The further elements that an attempt may call, in place of any that were recorded before.
    #[serde(rename = "followers")]
    Batch {
        attempt: AttemptId,
        indexes: IndexSet,
    },
    /// The attempt has moved to these CPUs. Only the daemon writes this record.
    Moved {
        attempt: AttemptId,
        cpus: Vec<usize>,
    },
}

/// All that the journal says about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub segment: Segment,
    pub at: Timestamp,
    pub shepherd: ShepherdId,
    pub cpus: Vec<usize>,
    pub channel: u16,
    pub claim: u64,
    pub process: Option<UniquePid>,
    pub outcome: Option<Outcome>,
    pub fault: Option<String>,
    pub batch: IndexSet,
}

pub type Entries = BTreeMap<AttemptId, Entry>;

/// Adds a segment's records to `entries`. A line that a full disk or a kill has torn is skipped.
pub fn replay(folder: &Path, segment: Segment, entries: &mut Entries) -> io::Result<()> {
    let text = fs::read(segment.path(folder))?;
    let lines = text.split(|&byte| byte == b'\n');
    for record in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
        match record {
            Record::Started { attempt, at, shepherd, cpus, channel, claim } => {
                let (process, outcome, fault, batch) = Default::default();
                let entry = Entry {
                    segment,
                    at,
                    shepherd,
                    cpus,
                    channel,
                    claim,
                    process,
                    outcome,
                    fault,
                    batch,
                };
                entries.insert(attempt, entry);
            }
            Record::Spawned { attempt, process } => {
                if let Some(entry) = entries.get_mut(&attempt) {
                    entry.process = Some(process);
                }
            }
            Record::Ended { attempt, outcome, fault } => {
                if let Some(entry) = entries.get_mut(&attempt) {
                    (entry.outcome, entry.fault) = (Some(outcome), fault);
                }
            }
            Record::Batch { attempt, indexes } => {
                if let Some(entry) = entries.get_mut(&attempt) {
                    entry.batch = indexes;
                }
            }
            Record::Moved { attempt, cpus } => {
                if let Some(entry) = entries.get_mut(&attempt) {
                    entry.cpus = cpus;
                }
            }
            Record::Acknowledged(attempts) => {
                for attempt in attempts {
                    entries.remove(&attempt);
                }
            }
        }
    }
    Ok(())
}

/// Appends records, and keeps the last segment open.
pub struct Writer {
    folder: PathBuf,
    open: Option<(Segment, File)>,
    line: Vec<u8>,
}

impl Writer {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, open: None, line: Vec::new() }
    }

    pub fn append(&mut self, segment: Segment, record: &Record) -> io::Result<()> {
        let file = match self.open.take() {
            Some((open, file)) if open == segment => file,
            _ => privileged(|| OpenOptions::new().append(true).open(segment.path(&self.folder)))?,
        };
        let (_, file) = self.open.insert((segment, file));
        // The first newline separates this record from a torn one. A single write keeps the record
        // whole.
        self.line.clear();
        self.line.push(b'\n');
        serde_json::to_writer(&mut self.line, record)?;
        self.line.push(b'\n');
        let written = file.write_all(&self.line);
        self.line.clear();
        self.line.shrink_to(64 * 1024);
        written
    }

    /// The size of a segment, if it is the one that is open.
    fn size_of(&self, segment: Segment) -> Option<u64> {
        let (_, file) = self.open.as_ref().filter(|(open, _)| *open == segment)?;
        Some(file.metadata().ok()?.len())
    }
}

/// The daemon's side of the journal, which assigns segments and deletes them.
pub struct Journal {
    writer: Writer,
    current: Segment,
    /// How many launches were given the current segment.
    launches: usize,
    segment_of: HashMap<AttemptId, Segment>,
    /// How many unacknowledged attempts each segment on disk has.
    unacknowledged: BTreeMap<Segment, usize>,
}

impl Journal {
    /// Opens the journal, and returns it with the attempts that earlier daemons have left
    /// unacknowledged.
    pub fn open(folder: PathBuf) -> io::Result<(Self, Entries)> {
        let mut unacknowledged = BTreeMap::new();
        for file in fs::read_dir(&folder)? {
            let name = file?.file_name();
            let number = name.to_str().and_then(|name| name.strip_suffix(SUFFIX)?.parse().ok());
            let unknown = || io::Error::other(format!("{name:?} is from a newer release"));
            unacknowledged.insert(Segment(number.ok_or_else(unknown)?), 0);
        }
        let mut entries = Entries::new();
        for &segment in unacknowledged.keys() {
            replay(&folder, segment, &mut entries)?;
        }
        for entry in entries.values() {
            *unacknowledged.entry(entry.segment).or_default() += 1;
        }
        let mut journal = Self {
            writer: Writer::new(folder),
            current: Segment(unacknowledged.keys().last().map_or(0, |last| last.0 + 1)),
            launches: 0,
            segment_of: entries.iter().map(|(&attempt, entry)| (attempt, entry.segment)).collect(),
            unacknowledged,
        };
        journal.delete_acknowledged();
        Ok((journal, entries))
    }

    /// The segment for an attempt's records.
    pub fn assign(&mut self, attempt: AttemptId) -> io::Result<Segment> {
        if let Some(&segment) = self.segment_of.get(&attempt) {
            return Ok(segment);
        }
        if self.launches == LAUNCHES_PER_SEGMENT {
            self.begin_segment();
        }
        if self.launches == 0 {
            let path = self.current.path(&self.writer.folder);
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        }
        self.launches += 1;
        self.segment_of.insert(attempt, self.current);
        *self.unacknowledged.entry(self.current).or_default() += 1;
        Ok(self.current)
    }

    /// A shepherd has gone on to `successor` by itself, in the same segment.
    pub fn assign_beside(&mut self, successor: AttemptId, attempt: AttemptId) {
        if let Some(&segment) = self.segment_of.get(&attempt)
            && self.segment_of.insert(successor, segment).is_none()
        {
            *self.unacknowledged.entry(segment).or_default() += 1;
        }
    }

    fn begin_segment(&mut self) {
        (self.current, self.launches) = (Segment(self.current.0 + 1), 0);
    }

    /// Adds a record of the daemon's own about an attempt. The record only informs a later daemon,
    /// so a full disk may drop it.
    pub fn amend(&mut self, attempt: AttemptId, record: &Record) {
        if let Some(&segment) = self.segment_of.get(&attempt) {
            let _ = self.writer.append(segment, record);
        }
    }

    pub fn acknowledge(&mut self, attempts: &[AttemptId]) {
        let mut by_segment = BTreeMap::<_, Vec<_>>::new();
        for attempt in attempts {
            if let Some(segment) = self.segment_of.remove(attempt) {
                by_segment.entry(segment).or_default().push(*attempt);
            }
        }
        for (segment, attempts) in by_segment {
            self.unacknowledged
                .entry(segment)
                .and_modify(|unacknowledged| *unacknowledged -= attempts.len());
            // Without this record the next daemon reports the attempts again, which changes
            // nothing.
            let _ = self.writer.append(segment, &Record::Acknowledged(attempts));
        }
        if self.writer.size_of(self.current) > Some(BYTES_PER_SEGMENT) {
            self.begin_segment();
        }
        self.delete_acknowledged();
    }

    fn delete_acknowledged(&mut self) {
        self.unacknowledged.retain(|&segment, &mut unacknowledged| {
            let needed = unacknowledged > 0 || segment == self.current;
            needed || fs::remove_file(segment.path(&self.writer.folder)).is_err()
        });
        // A deleted segment takes up room for as long as it is open.
        self.writer.open.take_if(|(open, _)| !self.unacknowledged.contains_key(open));
    }
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;
    use xce_model::job::Ending;
    use xce_model::units::Size;

    use super::*;

    fn attempt(index: u32) -> AttemptId {
        AttemptId { job: JobId(1), index, number: 1, member: 0 }
    }

    fn start(journal: &mut Journal, index: u32) -> Segment {
        let (attempt, shepherd) = (attempt(index), ShepherdId(7));
        let segment = journal.assign(attempt).unwrap();
        let record = Record::Started {
            attempt,
            at: Timestamp(5),
            shepherd,
            cpus: vec![],
            channel: 2,
            claim: 0,
        };
        journal.writer.append(segment, &record).unwrap();
        segment
    }

    #[test]
    fn a_new_daemon_finds_what_was_not_acknowledged_even_after_a_torn_line() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path().into()).unwrap();
        let [segment, ..] = [0, 1, 2].map(|index| start(&mut journal, index));
        journal.writer.open.as_ref().map(|(_, file)| file).unwrap().write_all(b"{\"end").unwrap();
        let bare = Outcome::bare(Ending::Finished, Timestamp(9));
        let outcome = Outcome { peak_mem: Size(123_456_789), ..bare };
        let ended = Record::Ended { attempt: attempt(1), outcome: outcome.clone(), fault: None };
        journal.writer.append(segment, &ended).unwrap();
        journal.acknowledge(&[attempt(0)]);

        let (_, entries) = Journal::open(folder.path().into()).unwrap();
        let found: Vec<_> = entries.into_iter().map(|(id, entry)| (id, entry.outcome)).collect();
        assert_eq!(found, [(attempt(1), Some(outcome)), (attempt(2), None)]);
    }

    #[test]
    fn a_long_job_keeps_only_its_own_segment() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path().into()).unwrap();
        start(&mut journal, 0);
        for index in 1..4 * LAUNCHES_PER_SEGMENT as u32 {
            start(&mut journal, index);
            journal.acknowledge(&[attempt(index)]);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
