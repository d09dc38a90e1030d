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
        let script = Self::read_any(name, source)?;
        let is_for_sbatch = |(_, line): &(_, &[u8])| line.starts_with(b"#SBATCH");
        if let Some((number, _)) = header(&script.text).find(is_for_sbatch) {
            return Err(invalid!(
                "{name}:{number}: #SBATCH lines would be ignored; submit the script with the sbatch of `xcectl compat DIR`, or write its options as #XCE lines in place of them"
            ));
        }

        Ok(script)
    }

    /// Like [`Self::read`], for a caller that reads the `#SBATCH` lines itself, and no others.
    pub fn read_for_sbatch(name: &str, source: impl Read) -> Result<Self, Invalid> {
        let script = Self::read_any(name, source)?;
        let is_ours = |(_, line): &(_, &[u8])| after_marker(line, "#XCE").is_some_and(has_option);
        if let Some((number, _)) = own_lines(&script.text).find(is_ours) {
            return Err(invalid!(
                "{name}:{number}: sbatch would ignore #XCE lines; submit the script with `xcectl submit`, or write its options as #SBATCH lines in place of them"
            ));
        }
        Ok(script)
    }

    /// Fails if a program that is to run as a command is a script with directives, since only a
    /// submitted script's are read. `start` is the beginning of the program's file.
    pub fn check_command(name: &str, start: &[u8]) -> Result<(), Invalid> {
        match header(start).find(|(_, line)| after_marker(line, "#XCE").is_some_and(has_option)) {
            Some((number, _)) => Err(invalid!(
                "{name}:{number}: a command's #XCE lines would be ignored; submit it as a script with `xcectl submit {name}`, or ignore them with `-- env {name}`"
            )),
            None => Ok(()),
        }
    }

    fn read_any(name: &str, source: impl Read) -> Result<Self, Invalid> {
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

/// What follows the marker in a line that starts with it.
fn after_marker<'a>(line: &'a [u8], marker: &str) -> Option<&'a [u8]> {
    let (start, rest) = line.split_at_checked(marker.len())?;
    start.eq_ignore_ascii_case(marker.as_bytes()).then_some(rest)
}

/// Whether an option follows a marker, whatever separates the two.
fn has_option(words: &[u8]) -> bool {
    let starts_option = |(separator, rest): (&[u8], &[u8]), is_first: fn(u8) -> bool| {
        !separator.chars().any(char::is_alphanumeric) && rest.first().copied().is_some_and(is_first)
    };
    let is_short = |letter: u8| OptionSyntax::find_short(letter.into()).is_some();
    // A dash straight after the marker is a hyphen, as in "#XCE-aware".
    let short = words.split_once_str("-").filter(|(separator, _)| !separator.is_empty());
    words.split_once_str("--").is_some_and(|it| starts_option(it, |c| c.is_ascii_alphabetic()))
        || short.is_some_and(|it| starts_option(it, is_short))
}

/// The option that a word names, and the value that is attached to it, as in `--cpus=2` or `-c2`.
fn option_in(word: &[u8]) -> Result<(&'static OptionSyntax, Option<&[u8]>), Invalid> {
    let unknown = || invalid!("expected an option such as --cpus, not `{}`", printable(word));
    match word {
        [b'-', b'-', ..] => {
            let (name, value) =
                word.split_once_str("=").map_or((word, None), |(n, v)| (n, Some(v)));
            Ok((OptionSyntax::find(&name.to_str_lossy())?, value))
        }
        [b'-', letter, rest @ ..] => {
            let syntax = OptionSyntax::find_short(char::from(*letter)).ok_or_else(unknown)?;
            Ok((syntax, (!rest.is_empty()).then(|| rest.strip_prefix(b"=").unwrap_or(rest))))
        }
        _ => Err(unknown()),
    }
}

/// Directives end at the first command. A line that looks like one and would have no effect is an
/// error, with its number.
fn directives(text: &[u8]) -> Result<Options, (usize, Invalid)> {
    let (mut options, mut has_had_command) = (Options::default(), false);
    for (number, line) in own_lines(text) {
        has_had_command |= !line.is_empty() && line[0] != b'#';
        let Some(words) = after_marker(line, "#XCE") else { continue };
        let has_option = has_option(words);
        let parsed = match words.first() {
            _ if has_had_command && has_option => Err(invalid!(
                "a directive must come before the first command; move this one up, or write ##XCE to make it a comment"
            )),
            _ if has_had_command => Ok(()),
            Some(byte) if byte.is_ascii_whitespace() => parse_directive(words, &mut options),
            _ if has_option => Err(invalid!(
                "#XCE must be followed by a plain space, and not by a colon, a no-break space or the like"
            )),
            _ => Ok(()),
        };
        parsed.map_err(|cause| (number, cause))?;
    }
    Ok(options)
}

/// The script's trimmed lines with their numbers, without its here-documents, which may hold other
/// scripts.
fn own_lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut lines = (1..).zip(text.lines().map(<[u8]>::trim_ascii));
    std::iter::from_fn(move || {
        let (number, line) = lines.next()?;
        if let Some(delimiter) = here_document_delimiter(line) {
            lines.find(|(_, line)| *line == delimiter);
        }
        Some((number, line))
    })
}

/// The lines above the script's first command, with their numbers.
fn header(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    own_lines(text).take_while(|(_, line)| line.is_empty() || line[0] == b'#')
}

fn here_document_delimiter(line: &[u8]) -> Option<&[u8]> {
    let (before, rest) = line.split_once_str("<<").filter(|_| !line.starts_with(b"#"))?;
    let rest = rest.trim_start_with(|it| matches!(it, '-' | ' ' | '\'' | '"' | '\\'));
    let length = rest.iter().take_while(|it| it.is_ascii_alphanumeric() || **it == b'_').count();
    let is_shift = before.contains_str("((");
    (length > 0 && !is_shift).then(|| &rest[..length])
}

fn parse_directive(line: &[u8], options: &mut Options) -> Result<(), Invalid> {
    let words = shlex::bytes::split(line).ok_or_else(|| invalid!("a quote is not closed"))?;
    let mut words = words.iter().map(Vec::as_slice);
    while let Some(word) = words.next() {
        let (syntax, attached) = option_in(word)?;
        let next_word = || syntax.value_name.and_then(|_| words.next());
        let value = attached.or_else(next_word);
        if matches!(syntax.value_name, Some("PATH" | "DIR")) && value.is_some_and(has_variable) {
            return Err(invalid!(
                "--{}: no shell expands a variable in a directive; write the path out, or give the option on the command line",
                syntax.name
            ));
        }
        options.add(syntax.parse(value)?)?;
        if options.iter().len() > JOB_OPTIONS {
            return options.check();
        }
    }
    Ok(())
}

fn has_variable(text: &[u8]) -> bool {
    text.windows(2)
        .any(|pair| matches!(pair, [b'$', b'{' | b'(' | b'_' | b'A'..=b'Z' | b'a'..=b'z']))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "#!/bin/sh\n#XCE --cpus 2 --name='a b' # why\n\n#XCE --hold\ncat <<-'END'\n#XCE --cpus 9\nEND\n";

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
    fn a_short_flag_is_a_directive_like_any_other() {
        let options = |text: &str| read(text).map(|script| script.options);
        assert_eq!(options("#XCE -c 2 -m1G -J=a"), options("#XCE --cpus 2 --mem 1G --name a"));
        assert!(options("#XCE -Z 2").unwrap_err().0.contains("not `-Z`"));
        assert!(options("true\n#XCE -c 2").unwrap_err().0.contains("before the first command"));
        assert!(options("true\n#XCE - a remark\n#XCE-aware").is_ok());
    }

    #[test]
    fn sbatch_refuses_the_directives_that_it_would_ignore() {
        let read = |text: &str| JobScript::read_for_sbatch("job.sh", text.as_bytes());
        assert!(read("#SBATCH -c2\n##XCE --cpus 2\n#XCE: a remark").is_ok());
        let refusal = read("#SBATCH -c2\n#XCE --mem 1G").unwrap_err().to_string();
        assert!(refusal.starts_with("job.sh:2: sbatch would ignore #XCE lines"), "{refusal}");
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
            (
                b"x=$((1<<y))\n#XCE --cpus 2",
                "job.sh:2: a directive must come before the first command; move this one up, or write ##XCE to make it a comment",
            ),
            (
                "#XCE\u{a0}--cpus 2".as_bytes(),
                "job.sh:1: #XCE must be followed by a plain space, and not by a colon, a no-break space or the like",
            ),
            (
                b"#XCE: --cpus 2",
                "job.sh:1: #XCE must be followed by a plain space, and not by a colon, a no-break space or the like",
            ),
            (
                b"#XCE --hold\n#SBATCH -c2",
                "job.sh:2: #SBATCH lines would be ignored; submit the script with the sbatch of `xcectl compat DIR`, or write its options as #XCE lines in place of them",
            ),
            (
                b"#XCE --stdout /scratch/$USER/log",
                "job.sh:1: --stdout: no shell expands a variable in a directive; write the path out, or give the option on the command line",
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
