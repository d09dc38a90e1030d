//! Where a job's output and checkpoints go. The controller and the worker both work it out here.

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::{JobSpec, Sink};
use crate::{Invalid, JobId, invalid};

/// Where one of an element's output streams goes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    Discard,
    /// An absolute path. `shared` says that other elements write there too, so none may empty it.
    File {
        path: BString,
        shared: bool,
    },
    /// To the client that runs the job, through a spool in the worker's folder.
    Client,
    /// Standard error goes wherever standard output does.
    WithStdout,
}

/// One element of a job, which is all that a path pattern can refer to.
#[derive(Clone, Copy)]
pub struct Paths<'a> {
    pub spec: &'a JobSpec,
    pub user: &'a str,
    pub job: JobId,
    pub index: u32,
}

impl Paths<'_> {
    pub fn stdout(&self) -> Destination {
        match self.spec.options.stdout() {
            Some(sink) => self.destination(sink),
            None if self.spec.options.attach().is_some() => Destination::Client,
            // A file for each call would cost more than the call.
            None if self.spec.options.function().is_some() => self.file(b"xce-%j.out"),
            None => self.file(self.default_name("out").as_bytes()),
        }
    }

    pub fn stderr(&self) -> Destination {
        match (self.spec.options.stderr(), self.spec.options.attach()) {
            (Some(sink), _) if Some(sink) != self.spec.options.stdout() => self.destination(sink),
            (None, Some(super::Attach::Pipes)) => Destination::Client,
            _ => Destination::WithStdout,
        }
    }

    /// The same for every attempt.
    pub fn checkpoint_dir(&self) -> BString {
        match self.spec.options.checkpoint_dir() {
            Some(pattern) => self.expand(pattern).0,
            None => self.expand(self.default_name("checkpoint").as_bytes()).0,
        }
    }

    fn is_array(&self) -> bool {
        self.spec.options.array().is_some()
    }

    fn default_name(&self, extension: &str) -> String {
        format!("xce-%j{}.{extension}", if self.is_array() { "_%a" } else { "" })
    }

    fn destination(&self, sink: &Sink) -> Destination {
        match sink {
            Sink::Discard => Destination::Discard,
            Sink::File(pattern) => self.file(pattern),
        }
    }

    fn file(&self, pattern: &[u8]) -> Destination {
        let (path, has_index) = self.expand(pattern);
        Destination::File { path, shared: self.is_array() && !has_index }
    }

    /// The absolute path, and whether the element's index is part of it.
    fn expand(&self, pattern: &[u8]) -> (BString, bool) {
        let mut path = BString::default();
        if let Some(cwd) = self.spec.options.cwd().filter(|_| !pattern.starts_with(b"/")) {
            path.extend(cwd.trim_end_with(|character| character == '/'));
            path.push(b'/');
        }
        let mut has_index = false;
        let mut bytes = pattern.iter().copied();
        while let Some(byte) = bytes.next() {
            match if byte == b'%' { bytes.next() } else { None } {
                Some(b'j') => path.extend(self.job.to_string().bytes()),
                Some(b'a') => {
                    has_index = true;
                    path.extend(self.index.to_string().bytes());
                }
                // A name is text, and must not steer the file into another folder.
                Some(b'x') => path.extend(self.spec.name().replace("/", "_")),
                Some(b'u') => path.extend(self.user.bytes()),
                _ => path.push(byte),
            }
        }
        (path, has_index)
    }
}

pub(super) fn check_pattern(pattern: &[u8]) -> Result<(), Invalid> {
    let mut bytes = pattern.iter();
    while bytes.any(|&byte| byte == b'%') {
        if !bytes.next().is_some_and(|letter| b"jaxu%".contains(letter)) {
            return Err(invalid!("a path knows %j (id), %a (index), %x (name), %u (user) and %%"));
        }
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
        let paths = Paths { spec: &spec, user: "ann", job: JobId(12), index: 3 };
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
    fn patterns_are_filled_in() {
        let options =
            [("array", "1-9"), ("name", "../a"), ("stdout", "none"), ("stderr", "/%u/%x-%%a")];
        assert_eq!(streams(&options), [Destination::Discard, file("/ann/.._a-%a", true)]);
        assert!(check_pattern(b"%q").is_err() && check_pattern(b"100%").is_err());
    }
}
