//! Where a job's output and checkpoints go. The controller and the worker both work it out here.

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::{JobOption, JobSpec, Layout, Sink};
use crate::{Invalid, JobId, invalid};

/// Where one of an element's output streams goes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    Discard,
    /// An absolute path. `shared` says that others write there too, or have written, so that nobody
    /// may empty it.
    File {
        path: BString,
        shared: bool,
    },
    /// The stream goes to the client that runs the job, through a spool in the worker's folder.
    Client,
    /// Standard error goes wherever standard output does.
    WithStdout,
}

/// One element of a job, which is all that a path pattern can refer to.
#[derive(Clone, Copy)]
pub struct ElementPaths<'a> {
    pub spec: &'a JobSpec,
    pub user: &'a str,
    pub job: JobId,
    pub index: u32,
    /// The host on which the file is opened, or nothing if that is not known yet.
    pub host: &'a str,
}

/// The member of an elastic job, or the task of a step, that an output file belongs to.
#[derive(Debug, Clone, Copy, Default)]
pub struct OutputOwner {
    pub rank: u32,
    pub generation: u32,
    pub step: u32,
    /// The position of a task's host among its step's hosts.
    pub node: u32,
}

/// A path, and the letters of the placeholders that went into it.
type Expanded = (BString, Vec<u8>);

impl ElementPaths<'_> {
    pub fn stdout(&self) -> Destination {
        self.stdout_of(OutputOwner::default())
    }

    pub fn stderr(&self) -> Destination {
        self.stderr_of(OutputOwner::default())
    }

    /// Both streams of a member.
    pub fn streams_of(&self, owner: OutputOwner) -> [Destination; 2] {
        [self.stdout_of(owner), self.stderr_of(owner)]
    }

    fn stdout_of(&self, owner: OutputOwner) -> Destination {
        let extension = || if self.is_elastic() { "r%t.g%g.out" } else { "out" };
        match self.spec.options.stdout() {
            Some(sink) => self.destination(sink, owner),
            None if self.spec.options.attach().is_some() => Destination::Client,
            // A file for each call would cost more than the call.
            None if self.spec.options.function().is_some() => self.file(b"xce-%j.out", owner),
            None => self.file(self.default_name(extension()).as_bytes(), owner),
        }
    }

    fn stderr_of(&self, owner: OutputOwner) -> Destination {
        match (self.spec.options.stderr(), self.spec.options.attach()) {
            (Some(sink), _) if Some(sink) != self.spec.options.stdout() => {
                self.destination(sink, owner)
            }
            (None, Some(super::Attach::Pipes)) => Destination::Client,
            _ => Destination::WithStdout,
        }
    }

    /// The output file of a step's task. The pattern is relative to the step's folder.
    pub fn task_file(&self, cwd: &[u8], pattern: &[u8], owner: OutputOwner) -> BString {
        self.expand_in(Some(cwd), pattern, owner).0
    }

    pub fn stdin(&self) -> Option<BString> {
        Some(self.expand(self.spec.options.stdin()?, OutputOwner::default()).0)
    }

    /// The folder for checkpoints, which is the same for every attempt.
    pub fn checkpoint_dir(&self) -> BString {
        match self.spec.options.checkpoint_dir() {
            Some(pattern) => self.expand(pattern, OutputOwner::default()).0,
            None => {
                self.expand(self.default_name("checkpoint").as_bytes(), OutputOwner::default()).0
            }
        }
    }

    fn is_array(&self) -> bool {
        self.spec.options.array().is_some()
    }

    fn is_elastic(&self) -> bool {
        Layout::of(&self.spec.options).is_ok_and(|layout| layout.is_some_and(Layout::is_elastic))
    }

    fn default_name(&self, extension: &str) -> String {
        format!("xce-%j{}.{extension}", if self.is_array() { "_%a" } else { "" })
    }

    fn destination(&self, sink: &Sink, owner: OutputOwner) -> Destination {
        match sink {
            Sink::Discard => Destination::Discard,
            Sink::File(pattern) => self.file(pattern, owner),
        }
    }

    fn file(&self, pattern: &[u8], owner: OutputOwner) -> Destination {
        let (path, letters) = self.expand(pattern, owner);
        let lacks = |letter| !letters.contains(&letter);
        let has_several = self.spec.options.array().is_some_and(|array| array.indexes.len() > 1);
        let is_of_the_element = !lacks(b'a') || !lacks(b'J');
        let shared = (has_several && !is_of_the_element)
            || (self.is_elastic() && (lacks(b't') || lacks(b'g')))
            || self.spec.options.has(JobOption::Append);
        Destination::File { path, shared }
    }

    fn expand(&self, pattern: &[u8], owner: OutputOwner) -> Expanded {
        self.expand_in(self.spec.options.cwd().map(|cwd| cwd.as_slice()), pattern, owner)
    }

    fn expand_in(&self, cwd: Option<&[u8]>, pattern: &[u8], owner: OutputOwner) -> Expanded {
        let (mut path, mut letters) = Expanded::default();
        if let Some(cwd) = cwd.filter(|_| !pattern.starts_with(b"/")) {
            path.extend(cwd.trim_end_with(|character| character == '/'));
            path.push(b'/');
        }
        for piece in pieces(pattern) {
            let (letter, width) = match piece {
                Piece::Text(text) => {
                    path.extend(text);
                    continue;
                }
                Piece::Placeholder { letter, width } => (letter, width),
            };
            letters.push(letter);
            let padded = |number: u64| format!("{number:0width$}").into_bytes();
            path.extend(match letter {
                b'j' => padded(self.job.0),
                b'J' => padded(super::slurm::own_id(&self.spec.options, self.job, self.index)),
                b'a' => padded(self.index.into()),
                b't' => padded(owner.rank.into()),
                b'g' => padded(owner.generation.into()),
                b's' => padded(owner.step.into()),
                b'n' => padded(owner.node.into()),
                // A name is text, and must not steer the file into another folder.
                b'x' => self.spec.name().replace("/", "_"),
                b'u' => self.user.into(),
                b'h' if self.host.is_empty() => "%h".into(),
                b'h' => self.host.into(),
                _ => "%".into(),
            });
        }
        (path, letters)
    }
}

pub enum Piece<'a> {
    Text(&'a [u8]),
    /// A `%`, the width to which a number is padded with zeros, and a letter. At the pattern's end
    /// the letter is NUL.
    Placeholder {
        letter: u8,
        width: usize,
    },
}

pub fn pieces(mut pattern: &[u8]) -> impl Iterator<Item = Piece<'_>> {
    const WIDEST: usize = 10;
    std::iter::from_fn(move || {
        let Some(after) = pattern.strip_prefix(b"%") else {
            let text;
            (text, pattern) = pattern.split_at(pattern.find_byte(b'%').unwrap_or(pattern.len()));
            return (!text.is_empty()).then_some(Piece::Text(text));
        };
        let (digits, rest) =
            after.split_at(after.iter().take_while(|it| it.is_ascii_digit()).count());
        let width = digits
            .iter()
            .fold(0, |width, digit| (width * 10 + usize::from(digit - b'0')).min(WIDEST));
        pattern = rest.get(1..).unwrap_or_default();
        Some(Piece::Placeholder { letter: rest.first().copied().unwrap_or(0), width })
    })
}

/// Whether the pattern has a placeholder with one of these letters.
pub fn uses_any(pattern: &[u8], letters: &[u8]) -> bool {
    pieces(pattern).any(
        |piece| matches!(piece, Piece::Placeholder { letter, .. } if letters.contains(&letter)),
    )
}

/// Whether the path stands for a descriptor of whichever process opens it.
pub fn names_a_descriptor(path: &[u8]) -> bool {
    matches!(path, b"/dev/stdout" | b"/dev/stderr")
        || path.starts_with(b"/dev/fd/")
        || path.starts_with(b"/proc/self/fd/")
}

pub(super) fn check_pattern(pattern: &[u8]) -> Result<(), Invalid> {
    let is_unknown = |piece| matches!(piece, Piece::Placeholder { letter, .. } if !b"jJaxuhtngs%".contains(&letter));
    if pieces(pattern).any(is_unknown) {
        return Err(invalid!(
            "a path knows %j (id), %a (index), %x (name), %u (user), %h (host), %t (rank), %g (generation), %s (task set) and %%"
        ));
    }
    match pattern.is_empty() {
        true => Err(invalid!("cannot be empty")),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::parse_option;

    fn streams(options: &[(&str, &str)]) -> [Destination; 2] {
        let mut spec = JobSpec::command(["/bin/prog"]).unwrap();
        for (name, value) in [("cwd", "/100%/")].iter().chain(options) {
            spec.options.set(parse_option(name, Some(value.as_bytes())).unwrap());
        }
        let paths = ElementPaths { spec: &spec, user: "ann", job: JobId(12), index: 3, host: "n1" };
        [paths.stdout(), paths.stderr()]
    }

    fn file(path: &str, shared: bool) -> Destination {
        Destination::File { path: path.into(), shared }
    }

    #[test]
    fn both_streams_share_one_file_by_default() {
        assert_eq!(streams(&[]), [file("/100%/xce-12.out", false), Destination::WithStdout]);
        assert_eq!(streams(&[("array", "1-9")])[0], file("/100%/xce-12_3.out", false));
    }

    #[test]
    fn each_member_of_an_elastic_job_has_a_file_unless_told_otherwise() {
        assert_eq!(streams(&[("nodes", "1:4")])[0], file("/100%/xce-12.r0.g0.out", false));
        assert_eq!(streams(&[("nodes", "1:4"), ("stdout", "/%t")])[0], file("/0", true));
    }

    #[test]
    fn patterns_are_filled_in() {
        let options =
            [("array", "1-9"), ("name", "../a"), ("stdout", "none"), ("stderr", "/%u/%x-%%a")];
        assert_eq!(streams(&options), [Destination::Discard, file("/ann/.._a-%a", true)]);
        assert_eq!(
            streams(&[("array", "1-9"), ("stdout", "/%h.%4j.%03a")])[0],
            file("/n1.0012.003", false)
        );
        assert!(check_pattern(b"%q").is_err() && check_pattern(b"100%").is_err());
    }
}
