//! Job scripts, and the `#XCE` directives at their top.

use std::io::Read;

use bstr::{BString, ByteSlice};

use super::spec::within;
use super::{OptionSyntax, Options};
use crate::limits::{JOB_OPTIONS, SCRIPT_BYTES};
use crate::text::printable;
use crate::{Invalid, invalid};

#[derive(Debug, Clone, PartialEq)]
pub struct JobScript {
    /// The script, without a byte order mark and with Unix line ends.
    pub text: BString,
    pub options: Options,
}

impl JobScript {
    /// Reads a script, taking no more than the size limit from `source`. `name` is for error
    /// messages.
    pub fn read(name: &str, source: impl Read) -> Result<Self, Invalid> {
        let mut bytes = Vec::new();
        (source.take(SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| invalid!("cannot read {name}: {error}"))?;
        let text = clean(name, &bytes)?;
        let options = directives(&text)
            .map_err(|(line_number, cause)| invalid!("{name}:{line_number}: {cause}"))?;
        Ok(Self { text, options })
    }
}

/// The program and the one argument, if any, in what follows a `#!`, as the kernel splits them.
pub fn interpreter_words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let line = line.trim_ascii();
    let (program, argument) = line.split_at(line.find_byteset(b" \t").unwrap_or(line.len()));
    [program, argument.trim_ascii()].into_iter().filter(|word| !word.is_empty())
}

fn clean(name: &str, bytes: &[u8]) -> Result<BString, Invalid> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(invalid!("{name} is saved as UTF-16; save it as UTF-8"));
    }
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    // A script with a #! line may carry an archive after its commands.
    let has_payload = text.contains(&0);
    if has_payload && !text.starts_with(b"#!") {
        return Err(invalid!("{name} is not a text script; to run a program, put -- before it"));
    }
    within(name, bytes.len(), SCRIPT_BYTES)?;
    let text = match has_payload {
        true => text.to_vec(),
        false if text.contains(&b'\n') => text.replace("\r\n", "\n"),
        false => text.replace("\r", "\n"),
    };
    match text.trim_ascii_start() {
        [] => Err(invalid!("{name} is empty")),
        // Leading blank lines would hide the #! line, and the script would get the wrong shell.
        trimmed if trimmed.starts_with(b"#!") => Ok(trimmed.into()),
        _ => Ok(text.into()),
    }
}

/// Directives end at the first command, so that a script can hold another as a here-document.
fn directives(text: &[u8]) -> Result<Options, (usize, Invalid)> {
    let mut options = Options::default();
    let lines = text.lines().map(<[u8]>::trim_ascii);
    for (position, line) in lines.take_while(|line| line.is_empty() || line[0] == b'#').enumerate()
    {
        if let Some((marker, words)) = line.split_at_checked(4)
            && marker.eq_ignore_ascii_case(b"#XCE")
            && words.first().is_some_and(u8::is_ascii_whitespace)
        {
            parse_directive(words, &mut options).map_err(|cause| (position + 1, cause))?;
        }
    }
    Ok(options)
}

fn parse_directive(line: &[u8], options: &mut Options) -> Result<(), Invalid> {
    let words = shlex::bytes::split(line).ok_or_else(|| invalid!("a quote is not closed"))?;
    let mut words = words.iter().map(Vec::as_slice);
    while let Some(word) = words.next() {
        if !word.starts_with(b"--") {
            return Err(invalid!("expected an option such as --cpus, not `{}`", printable(word)));
        }
        let (name, attached) = word.split_once_str("=").map_or((word, None), |(n, v)| (n, Some(v)));
        let syntax = OptionSyntax::find(&name.to_str_lossy())?;
        let next_word = || syntax.value_name.and_then(|_| words.next());
        options.set(syntax.parse(attached.or_else(next_word))?);
        if options.iter().len() > JOB_OPTIONS {
            return options.check();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "#!/bin/sh\n#XCE --cpus 2 --name='a b' # why\n\n#XCE --hold\necho\n#XCE --cpus 9\n";

    fn read(bytes: impl AsRef<[u8]>) -> Result<JobScript, Invalid> {
        JobScript::read("job.sh", bytes.as_ref())
    }

    #[test]
    fn directives_end_at_the_first_command() {
        let options = read(CLEAN).unwrap().options;
        assert_eq!(options.cpus(), Some(2));
        assert_eq!(options.name().unwrap(), "a b");
        assert!(options.has(crate::job::JobOption::Hold));
    }

    #[test]
    fn a_script_as_editors_save_it_equals_the_clean_one() {
        let crlf = CLEAN.replace('\n', "\r\n");
        for saved in [format!("\u{feff}{crlf}"), CLEAN.replace('\n', "\r"), format!("\n\n{CLEAN}")]
        {
            assert_eq!(read(&saved), read(CLEAN), "{saved:?}");
        }
    }

    #[test]
    fn refusals_name_the_place_and_the_remedy() {
        for (bytes, message) in [
            (
                &b"#!/bin/sh\n#XCE --cpsu 2\n"[..],
                "job.sh:2: unknown job option `--cpsu`; did you mean `cpus`?",
            ),
            (b"#XCE --mem\n", "job.sh:1: --mem: needs a value (SIZE)"),
            (b"\x7fELF\0", "job.sh is not a text script; to run a program, put -- before it"),
            (b"\xff\xfe#\0", "job.sh is saved as UTF-16; save it as UTF-8"),
            (b" \n", "job.sh is empty"),
        ] {
            assert_eq!(read(bytes).unwrap_err().0, message);
        }
        let endless = JobScript::read("job.sh", std::io::repeat(b'#'));
        assert_eq!(endless.unwrap_err().0, "job.sh is larger than the limit of 4M");
    }
}
