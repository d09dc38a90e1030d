//! The text of a workflow file, and errors that point into it.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

use xce_cli::format::shortened;
use xce_model::text::printable;
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

const FILE_BYTES: u64 = 16 << 20;

pub struct SourceFile {
    /// The path as the user gave it.
    pub path: PathBuf,
    pub text: String,
}

/// A value, and its byte offset in the file.
#[derive(Debug, Clone, Default)]
pub struct Located {
    pub text: String,
    pub at: usize,
}

/// Reads a workflow file or a sample sheet.
pub fn read_limited(path: &Path, name: &str) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid!("cannot read {name}: {error}"))?;
    match bytes.len() as u64 > FILE_BYTES {
        true => Err(invalid!("{name} is larger than the limit of {}", Size(FILE_BYTES))),
        false => Ok(bytes),
    }
}

impl SourceFile {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let name = printable(path.as_os_str().as_encoded_bytes());
        let bytes = read_limited(path, &name)?;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(invalid!("{name} is saved as UTF-16; save it as UTF-8"));
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = good.split(|&byte| byte == b'\n').count();
            invalid!("{name}:{line}: this is not UTF-8; save the file as UTF-8")
        })?;
        // A carriage return in a command of several lines would reach the shell.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { path: path.into(), text })
    }

    pub fn line(&self, at: usize) -> usize {
        self.text.as_bytes()[..at.min(self.text.len())].split(|&byte| byte == b'\n').count()
    }

    /// An error that names the file and the line, and quotes the line.
    pub fn error(&self, at: usize, message: impl Display) -> Invalid {
        let number = self.line(at);
        let line = self.text.lines().nth(number - 1).unwrap_or_default().trim().replace('\t', " ");
        let (message, line) = (printable(message.to_string()), printable(shortened(line, 200)));
        invalid!("{}:{number}: {message}\n    {line}", self.path.display())
    }
}
