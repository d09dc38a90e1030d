//! `--multi-prog`, with which a file says what each rank runs.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice, ByteVec};
use xce_model::job::Words;
use xce_model::limits::SCRIPT_BYTES;
use xce_model::{Invalid, invalid};
use xce_protocol::message::StepPlacement;

use crate::flags::Flags;

pub struct Programs(Vec<Line>);

struct Line {
    /// `None` stands for all the ranks that no earlier line has.
    ranks: Option<Vec<RangeInclusive<u32>>>,
    command: BString,
}

impl Line {
    fn parse(text: &[u8]) -> Result<Self> {
        let (ranks, command) =
            text.split_at(text.find_byteset(" \t").context("a program must follow the ranks")?);
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
        };
        let ranks = match &*ranks.to_str_lossy() {
            "*" => None,
            list => match list.split(',').map(range).collect() {
                None => bail!("{list:?} is not a list of ranks"),
                ranges => ranges,
            },
        };
        Ok(Self { ranks, command: command.into() })
    }

    /// The rank's position among the line's, if it is one of them.
    fn offset_of(&self, rank: u32) -> Option<u32> {
        let Some(ranges) = &self.ranks else { return Some(rank) };
        let mut before = 0u32;
        for range in ranges {
            if range.contains(&rank) {
                return Some(before.saturating_add(rank - range.start()));
            }
            before = before.saturating_add(range.end() - range.start()).saturating_add(1);
        }
        None
    }

    /// Only single quotes and backslashes quote, and they also keep `%t` and `%o` as they are.
    fn words(&self, rank: u32, offset: u32) -> Vec<BString> {
        let (mut words, mut word, mut is_quoted) = (Vec::new(), None::<BString>, false);
        let mut bytes = self.command.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            if byte.is_ascii_whitespace() && !is_quoted {
                words.extend(word.take());
                continue;
            }
            let word = word.get_or_insert_default();
            match byte {
                b'\'' => is_quoted = !is_quoted,
                _ if is_quoted => word.push(byte),
                b'\\' => word.extend(bytes.next()),
                b'%' if bytes.next_if_eq(&b't').is_some() => word.push_str(rank.to_string()),
                b'%' if bytes.next_if_eq(&b'o').is_some() => word.push_str(offset.to_string()),
                _ => word.push(byte),
            }
        }
        words.into_iter().chain(word).collect()
    }
}

impl Programs {
    pub fn of(flags: &Flags) -> Result<Option<Self>> {
        let Some(path) = flags.operands.first().filter(|_| flags.has("multi-prog")) else {
            return Ok(None);
        };
        let read = || {
            let mut text = Vec::new();
            File::open(path)?.take(SCRIPT_BYTES as u64 + 1).read_to_end(&mut text)?;
            ensure!(text.len() <= SCRIPT_BYTES, "it has more than {SCRIPT_BYTES} bytes");
            Self::parse(&text)
        };
        read().map(Some).with_context(|| format!("--multi-prog: {}", path.display()))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let text = text.replace("\r\n", "\n").replace("\\\n", "");
        let lines = text.lines().map(<[u8]>::trim_ascii);
        let parse =
            |line: &[u8]| Line::parse(line).with_context(|| format!("{:?}", line.as_bstr()));
        let lines = lines.filter(|line| !matches!(line, [] | [b'#', ..])).map(parse);
        lines.collect::<Result<_>>().map(Self)
    }

    fn highest_rank(&self) -> Option<u32> {
        self.0.iter().flat_map(|line| line.ranks.iter().flatten()).map(|range| *range.end()).max()
    }

    /// The number of tasks, if the file names them all.
    pub fn task_count(&self) -> Option<u32> {
        let is_closed = self.0.iter().all(|line| line.ranks.is_some());
        self.highest_rank().filter(|_| is_closed).map(|rank| rank.saturating_add(1))
    }

    fn command_of(&self, rank: u32) -> Result<Vec<BString>, Invalid> {
        let mut lines = self.0.iter().filter_map(|line| Some((line, line.offset_of(rank)?)));
        let (line, offset) =
            lines.next().ok_or_else(|| invalid!("--multi-prog: task {rank} has no program"))?;
        match lines.any(|(other, _)| other.ranks.is_some()) {
            true => Err(invalid!("--multi-prog: task {rank} has two programs")),
            false => Ok(line.words(rank, offset)),
        }
    }

    /// Gives each task its command, followed by the arguments that `srun` was given.
    pub fn assign(&self, placement: &mut StepPlacement, flags: &Flags) -> Result<(), Invalid> {
        let mut rank = 0;
        for task in placement.shares.iter_mut().flat_map(|share| &mut share.tasks) {
            let mut words = super::with_program_found(self.command_of(rank)?, flags);
            words.extend(flags.operands.iter().skip(1).map(|word| word.as_bytes().into()));
            task.command = Some(Words::new(words)?);
            rank += 1;
        }
        match self.highest_rank().filter(|&highest| highest >= rank) {
            Some(highest) => Err(invalid!("--multi-prog: there is no task {highest} among {rank}")),
            None => Ok(()),
        }
    }
}
