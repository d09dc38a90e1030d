//! The shell's expansions whose results can be told before a command runs.

use super::{Finder, LONGEST_PATH};
use crate::language::glob::Glob;
use crate::language::placeholders::{Segment, spelt};
use crate::shell::syntax::{Part, Script, Word};

/// How many values of one word or variable are followed.
const MOST_VALUES: usize = 256;
/// How many lists in braces are expanded in one word.
const MOST_LISTS: usize = 4;

impl Finder<'_> {
    pub(super) fn assign(&mut self, word: &Word, values: &[Vec<Segment>]) {
        let Some(name) = word.assigned() else { return };
        let texts =
            values.iter().filter_map(|it| Some(spelt(it)?.get(name.len() + 1..)?.to_owned()));
        let texts = Vec::from_iter(texts);
        if name == "PATH" {
            // In `PATH=$(pwd)/bin:$PATH` the unknown folder may well be this one.
            let guess = || {
                let written = word.parts.iter().filter_map(|part| match part {
                    Part::Bare(text) | Part::Quoted(text) => {
                        Some(text.trim_start_matches("PATH=").trim_start_matches('/').to_owned())
                    }
                    _ => None,
                });
                let earlier = self.search_path.clone().or_else(|| (self.variable)(name));
                Vec::from_iter(written.chain(earlier)).join(":")
            };
            let search_path = texts.first().cloned().unwrap_or_else(guess);
            self.assigned.insert(name.into(), vec![search_path.clone()]);
            self.search_path = Some(search_path);
        } else {
            self.assigned.insert(name.into(), texts);
        }
    }

    /// Gives the variable of `for NAME in ...` the values that are written out, or that `seq` counts.
    pub(super) fn assign_loop_variable(&mut self, script: &Script, position: usize) {
        let mut arguments = script.commands[position].arguments().skip(1).map(|(_, word)| word);
        let Some(name) = arguments.next().and_then(Word::literal) else { return };
        let mut values =
            Vec::from_iter(arguments.skip(1).flat_map(|it| self.values(it)).take(MOST_VALUES));
        if let Some(seq) =
            script.commands.get(position + 1).filter(|it| it.is_nested && it.program() == "seq")
        {
            let bounds = seq.arguments().skip(1).map(|(_, it)| spelt(self.values(it).first()?));
            let range = match bounds.collect::<Option<Vec<_>>>().as_deref() {
                Some([last]) => Some(format!("{{1..{last}}}")),
                Some([first, last]) => Some(format!("{{{first}..{last}}}")),
                _ => None,
            };
            values.extend(
                range.into_iter().flat_map(|it| with_braces_expanded(vec![Segment::Written(it)])),
            );
        }
        let texts = values.iter().filter(|it| !Glob::is_one(it)).filter_map(|it| spelt(it));
        self.assigned.insert(name, texts.collect());
    }

    /// What the shell would expand the word to, in any turn of a loop, as far as that can be told now.
    pub(super) fn values(&self, word: &Word) -> Vec<Vec<Segment>> {
        let literals = |texts: Vec<String>| {
            let texts = texts.into_iter().filter(|it| it.len() <= LONGEST_PATH);
            Vec::from_iter(texts.map(Segment::Literal))
        };
        let mut choices = Vec::new();
        for (position, part) in word.parts.iter().enumerate() {
            let choice = match part {
                Part::Bare(text) if position == 0 && text.starts_with("~/") => {
                    choices.push(literals(self.values_of("HOME")));
                    vec![Segment::Written(text[1..].into())]
                }
                Part::Bare(text) => vec![Segment::Written(text.clone())],
                Part::Quoted(text) => vec![Segment::Literal(text.clone())],
                Part::Variable(name) => literals(self.values_of(name)),
                Part::Modified { name, operator, operand } => {
                    literals(modified(self.values_of(name), operator, operand))
                }
                // The inputs and outputs are declared, and may be many.
                Part::Slot(slot) => match self.words_of(*slot) {
                    words if words.len() > 1 && self.is_for_files(*slot) => Vec::new(),
                    words if words.len() > MOST_VALUES => Vec::new(),
                    words => {
                        Vec::from_iter(words.into_iter().map(|it| Segment::Literal(it.into())))
                    }
                },
                Part::Computed => Vec::new(),
            };
            choices.push(choice);
        }
        product(choices).into_iter().flat_map(with_braces_expanded).take(MOST_VALUES).collect()
    }

    fn values_of(&self, name: &str) -> Vec<String> {
        self.assigned.get(name).cloned().unwrap_or_else(|| Vec::from_iter((self.variable)(name)))
    }
}

/// The words that take one segment from each of the choices.
fn product(choices: Vec<Vec<Segment>>) -> Vec<Vec<Segment>> {
    let mut words = vec![Vec::new()];
    for choice in choices {
        if let [only] = &choice[..] {
            for word in &mut words {
                word.push(only.clone());
            }
            continue;
        }
        let longer = words.iter().flat_map(|word| {
            choice.iter().map(move |it| [&word[..], std::slice::from_ref(it)].concat())
        });
        words = longer.take(MOST_VALUES).collect();
    }
    words
}

/// The words that Bash makes of one such as `chr{1..22}.{fa,fai}`.
fn with_braces_expanded(segments: Vec<Segment>) -> Vec<Vec<Segment>> {
    let mut words = vec![segments];
    for _ in 0..MOST_LISTS {
        let expanded = words.iter().filter_map(|word| with_first_list_expanded(word));
        match Vec::from_iter(expanded.flatten().take(MOST_VALUES)) {
            expanded if expanded.is_empty() => break,
            expanded => words = expanded,
        }
    }
    words
}

fn with_first_list_expanded(segments: &[Segment]) -> Option<Vec<Vec<Segment>>> {
    segments.iter().enumerate().find_map(|(at, segment)| {
        let Segment::Written(text) = segment else { return None };
        let (before, rest) = text.split_once('{')?;
        let (list, after) = rest.split_once('}')?;
        let word = |entry| {
            let mut word = segments.to_vec();
            word[at] = Segment::Written(format!("{before}{entry}{after}"));
            word
        };
        Some(entries(list)?.into_iter().map(word).collect())
    })
}

/// The entries of `a,b` or of `01..22`.
fn entries(list: &str) -> Option<Vec<String>> {
    if list.contains(',') {
        return Some(list.split(',').take(MOST_VALUES).map(Into::into).collect());
    }
    let (first, last) = list.split_once("..")?;
    let [from, to] = [first.parse::<u64>().ok()?, last.parse().ok()?];
    let is_padded = [first, last].iter().any(|it| it.len() > 1 && it.starts_with('0'));
    let width = if is_padded { first.len().max(last.len()).min(20) } else { 0 };
    let numbers = (from.min(to)..=from.max(to)).take(MOST_VALUES);
    Some(numbers.map(|number| format!("{number:0width$}")).collect())
}

/// What `${name:-operand}`, `${name%operand}` or the like gives for a variable with these values.
fn modified(values: Vec<String>, operator: &str, operand: &str) -> Vec<String> {
    let shortened = |value: &String| {
        let kept = match (operator, operand) {
            ("%", ".*") => value.rsplit_once('.').map(|(kept, _)| kept),
            ("%%", ".*") => value.split_once('.').map(|(kept, _)| kept),
            _ if operand.contains('*') => return None,
            _ => value.strip_suffix(operand),
        };
        Some(kept.unwrap_or(value).to_owned())
    };
    match operator {
        "%" | "%%" => values.iter().filter_map(shortened).collect(),
        ":-" | ":=" if values.iter().all(String::is_empty) => vec![operand.into()],
        _ => values,
    }
}
