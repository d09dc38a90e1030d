//! The shell's expansions whose results can be told before a command runs.

use crate::language::placeholders::Segment;

/// How many values of one word or variable are followed.
pub const MOST_VALUES: usize = 256;
/// How many lists in braces are expanded in one word.
const MOST_LISTS: usize = 4;

/// The words that take one segment from each of the choices.
pub fn product(choices: Vec<Vec<Segment>>) -> Vec<Vec<Segment>> {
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
pub fn with_braces_expanded(segments: Vec<Segment>) -> Vec<Vec<Segment>> {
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
pub fn modified(values: Vec<String>, operator: &str, operand: &str) -> Vec<String> {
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
