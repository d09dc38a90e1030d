//! The default shell, in which any failed command fails the step, and what it says of a failure.
//!
//! The shell writes a line about the failed command to a file named after the attempt's marker.
//! The shepherd copies that line to the step's stderr. It fails the step even if the shell exits
//! with 0, as the shell does after a failure in `<(...)` or in the background.

use std::collections::HashSet;
use std::ops::Range;

use xce_model::Invalid;
use xce_model::job::{JobSpec, Words};

use super::LONGEST_ARGUMENT;
use super::syntax::{And, Command, Part, Role, Script, Word};

pub const NAME: &str = "bash";

/// The prelude has no line end, so that the command's lines keep their numbers.
const BASH_PRELUDE: &str = concat!(
    "shopt -s inherit_errexit 2>&-;set -Eeuo pipefail;xce_f=$TMPDIR/.$XCE_MARKER;",
    r#"trap 'xce_s=${PIPESTATUS[@]};[[ $- != *e* ]]||"#,
    r#"echo "line $LINENO failed with status $xce_s: $BASH_COMMAND">>"$xce_f"' ERR;"#,
);
const SH_PRELUDE: &str = concat!(
    r#"trap 'xce_s=$?;[ $xce_s = 0 ]||"#,
    r#"echo "command $xce_n failed with status $xce_s">>"$TMPDIR/.$XCE_MARKER"' EXIT;"#,
);
/// The keywords and built-in commands of Bash that `/bin/sh` lacks, or has in another form.
const OF_BASH: &str = "! . : [[ ]] { } alias bg bind break builtin caller case command compgen complete \
    continue coproc declare dirs disown do done elif else enable esac eval exit export fc fg fi for \
    function getopts hash help history if jobs kill let local logout mapfile popd printf pushd read \
    readarray readonly return select set shift shopt source suspend then time times trap type typeset \
    ulimit umask unalias unset until wait while";
/// The commands whose failure in front of `&&` is an answer, and no error.
const TESTS: [&str; 14] = [
    "false", "[", "[[", "test", "grep", "egrep", "zgrep", "pgrep", "cmp", "diff", "command",
    "type", "which", "read",
];
/// Goes in front of the operator in `a && b`. That makes `a` a command of its own, to which `set -e`
/// applies, and still skips `b` where `set -e` is off.
const STATUS_CHECK: &str = ";(exit $?)";
const BROKEN_PIPE: &str = "141";

/// Completes the job of a step that has the strict shell.
pub fn harden(job: &mut JobSpec, may_use_sh: bool) -> Result<(), Invalid> {
    let Some(text) = job.script.take().map(|text| text.to_string()) else { return Ok(()) };
    let script = Script::parse(&text);
    if may_use_sh && text.len() < LONGEST_ARGUMENT / 10 && is_the_same_in_sh(&script) {
        job.command = Words::new(["/bin/sh", "-ec", &numbered(&text, &script)])?;
        return Ok(());
    }
    let text = BASH_PRELUDE.to_owned() + &with_checks(&text, &script);
    if text.len() <= LONGEST_ARGUMENT {
        job.command = Words::new([NAME, "-c", &text])?;
    } else {
        job.script = Some(format!("#!{NAME}\n{text}").into());
    }
    Ok(())
}

/// Whether this process's variables leave Bash as it is. They may bring it functions, such as
/// `module`.
pub fn is_bash_uncustomised() -> bool {
    let is_for_bash = |name: &[u8]| name.starts_with(b"BASH") || name == b"SHELLOPTS";
    !std::env::vars_os().any(|(name, _)| is_for_bash(name.as_encoded_bytes()))
}

/// Whether a script is only programs with fixed words. `/bin/sh` then does just what Bash would, and
/// often starts in half the time.
fn is_the_same_in_sh(script: &Script) -> bool {
    let is_fixed = |part: &Part| match part {
        Part::Bare(text) => !text.contains(['{', '~', '*', '?', '[']),
        Part::Quoted(text) => !text.contains('\\'),
        _ => false,
    };
    let is_portable = |command: &Command| {
        let mut arguments = command.words.iter().skip(1).filter_map(|word| word.literal());
        let name = command.words.first().and_then(|word| word.literal()).unwrap_or_default();
        command.words.iter().flat_map(|word| &word.parts).all(is_fixed)
            && command.arguments().next().is_some_and(|(at, _)| at == 0)
            && match name.as_str() {
                "echo" | "exec" | "cd" | "pwd" => arguments.all(|it| !it.starts_with('-')),
                "test" => {
                    arguments.next().is_some_and(|it| ["-e", "-f", "-s", "-d"].contains(&&*it))
                        && arguments.count() == 1
                }
                name => !OF_BASH.split(' ').any(|it| it == name),
            }
    };
    // A failure in front of `&&` is the script's own only if nothing follows that list.
    let joins_the_rest =
        |first: &And| first.command + script.ands.len() + 1 == script.commands.len();
    !script.is_intricate
        && script.ands.first().is_none_or(joins_the_rest)
        && !script.commands.is_empty()
        && script.commands.iter().all(is_portable)
}

/// Makes each of several commands leave its number behind, since `/bin/sh` cannot say which failed.
fn numbered(text: &str, script: &Script) -> String {
    if script.commands.len() == 1 {
        return text.into();
    }
    let mut text = text.to_owned();
    for (position, command) in script.commands.iter().enumerate().rev() {
        text.insert_str(command.span.start, &numbering(position));
    }
    SH_PRELUDE.to_owned() + &text
}

fn numbering(position: usize) -> String {
    format!("xce_n={}&&", position + 1)
}

/// Adds what it takes to notice the failures that `set -e` misses.
///
/// Each background command is put in braces, which gives it a shell that reports its failure. That
/// is not done in a script that refers to its background processes, and so sees to them itself.
fn with_checks(text: &str, script: &Script) -> String {
    // An operator within `${...}` or `[[ ... ]]` is none.
    let is_whole = |span: &Range<usize>| {
        let count = |part: &str| text[span.clone()].matches(part).count();
        count("${") <= count("}") && count("[[") <= count("]]")
    };
    // A function that ends in a test or a `return` is a test too.
    let ends_in_test = |&&(_, last): &&(String, usize)| {
        answers(&script.commands[last]) || script.commands[last].program() == "return"
    };
    let predicates =
        HashSet::<_>::from_iter(script.functions.iter().filter(ends_in_test).map(|(name, _)| name));
    let is_test = |and: &And| {
        let command = &script.commands[and.command];
        let mut ending = and.end.iter().flat_map(|&it| &script.commands[it].words);
        (answers(command) || predicates.contains(&command.program()))
            && !command.words.iter().any(keeps_output)
            && !ending.any(keeps_output)
    };
    let controls_jobs =
        |command: &Command| ["kill", "pkill", "jobs"].contains(&command.program().as_str());
    let has_job_control =
        text.contains("$!") || text.contains("${!}") || script.commands.iter().any(controls_jobs);
    let (wrapped, unwrapped): (Vec<_>, Vec<_>) =
        script.background.iter().partition(|span| !has_job_control && is_whole(span));
    let mut insertions = Vec::new();
    for span in wrapped {
        insertions.extend([(span.start, "{ "), (span.end, ";}")]);
    }
    for and in &script.ands {
        if is_whole(&script.commands[and.command].span)
            && !is_test(and)
            && !unwrapped.iter().any(|span| span.contains(&and.at))
        {
            insertions.push((and.at, STATUS_CHECK));
        }
    }
    insertions.sort_by_key(|&(at, _)| at);
    let (mut checked, mut done) = (String::new(), 0);
    for (at, insertion) in insertions {
        checked.extend([&text[done..at], insertion]);
        done = at;
    }
    checked + &text[done..]
}

/// Whether a command's status may be an answer. So is that of an assignment, of `(( ... ))` and of a
/// lone `$flag`, which have no program.
fn answers(command: &Command) -> bool {
    let program = command.program();
    TESTS.contains(&program.as_str()) || (program.is_empty() && command.arguments().count() <= 1)
}

fn keeps_output(word: &Word) -> bool {
    word.role == Role::Written && !matches!(word.start(), "/dev/null" | "1" | "2")
}

/// A step's command without what [`harden`] has put in front of it.
pub fn without_prelude(command: &str) -> String {
    let Some(numbered) = command.strip_prefix(SH_PRELUDE) else {
        let script = command.strip_prefix("#!bash\n").unwrap_or(command);
        return script.strip_prefix(BASH_PRELUDE).unwrap_or(command).replace(STATUS_CHECK, "");
    };
    let count = numbered.matches("xce_n=").count();
    (0..count).fold(numbered.into(), |text, position| text.replacen(&numbering(position), "", 1))
}

/// Says which part of a command has failed and how, given a line of the step's stderr.
pub fn explain(line: &str, command: &str) -> Option<String> {
    let (place, rest) = line.strip_prefix("xce: ")?.split_once(" failed with status ")?;
    let (statuses, last) = rest.split_once(": ").unwrap_or((rest, ""));
    let (statuses, script) = (Vec::from_iter(statuses.split(' ')), Script::parse(command));
    let text = |command_at: usize| command[script.commands[command_at].span.clone()].to_owned();
    let stages: Vec<String> = match place.split_once(' ')? {
        ("command", number) => {
            let position = number.parse::<usize>().ok()?.checked_sub(1);
            vec![text(position.filter(|&it| it < script.commands.len())?)]
        }
        (_, number) => {
            match find_pipeline(&script, command, number.parse().ok()?, statuses.len(), last) {
                Some(pipeline) => pipeline.into_iter().map(text).collect(),
                None => {
                    let other = |at| format!("command {at} of the pipe in {place}");
                    (1..statuses.len()).map(other).chain([last.into()]).collect()
                }
            }
        }
    };
    let is_cause = |status: &&str| !["0", BROKEN_PIPE].contains(status);
    let failed =
        statuses.iter().position(is_cause).or(statuses.iter().rposition(|&it| it == BROKEN_PIPE));
    let Some(failed) = failed else { return Some(format!("`{last}` failed")) };
    let (writer, status) = (&stages[failed], statuses[failed]);
    Some(match stages.get(failed + 1) {
        _ if status != BROKEN_PIPE => format!("`{writer}` exited with code {status}"),
        reader => format!(
            "`{writer}` was ended by a broken pipe, because {} stopped reading early. If that is meant, write {{ {writer} || test $? = 141; }}",
            reader.map_or("its reader".into(), |reader| format!("`{reader}`"))
        ),
    })
}

/// The pipeline of that length which is nearest to the line, and ends with the command that Bash
/// has named.
fn find_pipeline(
    script: &Script,
    text: &str,
    line: usize,
    length: usize,
    last: &str,
) -> Option<Vec<usize>> {
    let commands = &script.commands;
    let readers = HashSet::<_>::from_iter(commands.iter().filter_map(|it| it.piped_to));
    let starts = (0..commands.len()).filter(|at| !readers.contains(at));
    let pipelines = starts
        .map(|at| Vec::from_iter(std::iter::successors(Some(at), |&it| commands[it].piped_to)));
    let squeezed = |text: &str| text.replace([' ', '\t', '\n', '\\'], "");
    let line_ends = Vec::from_iter(text.match_indices('\n').map(|(at, _)| at));
    let ends_with_last = |pipeline: &Vec<usize>| {
        pipeline.len() == length
            && squeezed(&text[commands[pipeline[length - 1]].span.clone()]) == squeezed(last)
    };
    let distance = |pipeline: &Vec<usize>| {
        let start = commands[pipeline[length - 1]].span.start;
        (line_ends.partition_point(|&end| end < start) + 1).abs_diff(line)
    };
    // Pipelines on one line that end alike cannot be told apart.
    let candidates = Vec::from_iter(pipelines.filter(ends_with_last));
    let nearest = candidates.iter().map(distance).min()?;
    let mut nearest = candidates.into_iter().filter(|pipeline| distance(pipeline) == nearest);
    nearest.next().filter(|_| nearest.next().is_none())
}
