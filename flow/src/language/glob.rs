//! Globs, whose `{name}`s capture parts of file names.

use std::collections::HashSet;

use glob::Pattern;
use xce_model::{Invalid, invalid};

use super::placeholders::Segment;

const WILDCARDS: [char; 3] = ['*', '?', '['];
/// The limit on one glob's wildcards and captures, which bounds the work of a match.
const MOST_WILDCARDS: usize = 32;

#[derive(Debug, Clone, PartialEq)]
enum Token {
    Literal(String),
    /// `?`, or a class such as `[a-z]`.
    One(Pattern),
    Any,
    Capture(String),
    /// Any number of folders, each with its slash.
    Folders,
}

/// What one name in a path must match, or `**`.
#[derive(Debug, Clone, PartialEq)]
pub struct Component(Vec<Token>);

/// The captured texts, by name.
pub type Captures = Vec<(String, String)>;

#[derive(Debug, Clone)]
pub struct Glob {
    /// The folder in which the search starts, which is empty or ends in a slash.
    pub base: String,
    pub components: Vec<Component>,
    /// The glob ends in a slash.
    pub wants_folders: bool,
    /// The components as one list, with their slashes.
    tokens: Vec<Token>,
}

impl Glob {
    pub fn is_one(segments: &[Segment]) -> bool {
        segments.iter().any(|segment| match segment {
            Segment::Written(text) => text.contains(WILDCARDS),
            Segment::Literal(_) => false,
            Segment::Capture(_) => true,
        })
    }

    /// `normal` gives the one spelling of the folder in front of the first wildcard.
    pub fn new(segments: &[Segment], normal: impl Fn(&str) -> String) -> Result<Self, Invalid> {
        let mut names = vec![Vec::new()];
        for segment in segments {
            match segment {
                Segment::Capture(name) => push(&mut names, Token::Capture(name.clone())),
                Segment::Literal(text) => push_text(&mut names, text),
                Segment::Written(text) => push_pattern(&mut names, text)?,
            }
        }
        let wants_folders = names.len() > 1 && names.last().is_some_and(Vec::is_empty);
        let mut components = Vec::from_iter(names.into_iter().map(Component));
        components.truncate(components.len() - usize::from(wants_folders));
        let literal = components.iter().take_while(|it| it.literal().is_some()).count();
        let leading = components.drain(..literal.min(components.len() - 1));
        let base = String::from_iter(leading.map(|it| format!("{}/", it.prefix())));
        let base = match normal(&base) {
            here if here == "." => String::new(),
            other => other.trim_end_matches('/').to_owned() + "/",
        };
        components.retain(|it| !matches!(it.literal(), Some("" | ".")));
        for Component(tokens) in &mut components {
            if *tokens == [Token::Any, Token::Any] {
                *tokens = vec![Token::Folders];
            }
        }
        if components.last().is_some_and(Component::is_recursive) {
            components.push(Component(vec![Token::Any]));
        }
        let mut tokens = Vec::new();
        for (position, component) in components.iter().enumerate() {
            tokens.extend(component.0.iter().cloned());
            if position + 1 < components.len() && !component.is_recursive() {
                tokens.push(Token::Literal("/".into()));
            }
        }
        let wildcards = tokens.iter().filter(|it| !matches!(it, Token::Literal(_))).count();
        if wildcards.max(components.len()) > MOST_WILDCARDS {
            return Err(invalid!("a glob may have at most {MOST_WILDCARDS} wildcards or folders"));
        }
        Ok(Self { base, components, wants_folders, tokens })
    }

    /// What every match starts with, below the base.
    pub fn prefix(&self) -> &str {
        self.components.first().map_or("", Component::prefix)
    }

    /// The names of the captures, in order.
    pub fn capture_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for token in &self.tokens {
            if let Token::Capture(name) = token
                && !names.contains(&name.as_str())
            {
                names.push(name.as_str());
            }
        }
        names
    }

    /// Whether the captures alone tell the matches apart.
    pub fn captures_everything(&self) -> bool {
        self.tokens.iter().all(|token| matches!(token, Token::Literal(_) | Token::Capture(_)))
    }

    /// Matches a path below the base.
    pub fn captures(&self, path: &str) -> Option<Captures> {
        Matcher::run(&self.tokens, path)
    }

    /// The components of the whole path, given the base as an absolute path.
    pub fn absolute(&self, base: &str) -> Vec<Component> {
        Component::of_path(base).chain(self.components.iter().cloned()).collect()
    }
}

fn push(names: &mut [Vec<Token>], token: Token) {
    let Some(tokens) = names.last_mut() else { return };
    match (tokens.last_mut(), token) {
        (Some(Token::Literal(text)), Token::Literal(more)) => text.push_str(&more),
        (_, token) => tokens.push(token),
    }
}

fn push_text(names: &mut Vec<Vec<Token>>, text: &str) {
    for (position, part) in text.split('/').enumerate() {
        if position > 0 {
            names.push(Vec::new());
        }
        if !part.is_empty() {
            push(names, Token::Literal(part.into()));
        }
    }
}

fn push_pattern(names: &mut Vec<Vec<Token>>, pattern: &str) -> Result<(), Invalid> {
    let mut rest = pattern;
    while let Some(start) = rest.find(WILDCARDS) {
        push_text(names, &rest[..start]);
        rest = &rest[start..];
        let length = match rest.strip_prefix("[!").or_else(|| rest.strip_prefix('[')) {
            // A bracket that comes first in a class is one of its members.
            Some(class) => {
                let close = class.char_indices().skip(1).find(|&(_, it)| it == ']');
                close.map_or(rest.len(), |(at, _)| rest.len() - class.len() + at + 1)
            }
            None => 1,
        };
        let token = match &rest[..length] {
            "*" => Token::Any,
            one => Token::One(
                Pattern::new(one)
                    .map_err(|error| invalid!("{pattern} is not a glob: {}", error.msg))?,
            ),
        };
        push(names, token);
        rest = &rest[length..];
    }
    push_text(names, rest);
    Ok(())
}

impl Component {
    pub fn of_path(path: &str) -> impl Iterator<Item = Self> {
        let names = path.split('/').filter(|name| !name.is_empty());
        names.map(|name| Self(vec![Token::Literal(name.into())]))
    }

    pub fn is_recursive(&self) -> bool {
        self.0 == [Token::Folders]
    }

    pub fn literal(&self) -> Option<&str> {
        matches!(self.0[..], [] | [Token::Literal(_)]).then(|| self.prefix())
    }

    pub fn prefix(&self) -> &str {
        if let Some(Token::Literal(text)) = self.0.first() { text } else { "" }
    }

    fn suffix(&self) -> &str {
        if let Some(Token::Literal(text)) = self.0.last() { text } else { "" }
    }

    pub fn matches(&self, name: &str) -> bool {
        Matcher::run(&self.0, name).is_some()
    }
}

/// How a glob and the pattern of a path that has yet to be made may overlap.
pub struct Overlap {
    /// The glob's captures that the pattern already determines.
    pub captures: Captures,
    /// The glob could match only below the path.
    pub is_below: bool,
}

/// Compares two absolute patterns. In doubt, they overlap.
pub fn overlap(glob: &[Component], made: &[Component]) -> Option<Overlap> {
    let mut captures = Captures::new();
    for (wanted, made) in glob.iter().zip(made) {
        match (wanted.literal(), made.literal()) {
            _ if wanted.is_recursive() => return Some(Overlap { captures, is_below: true }),
            (_, Some(name)) => captures.extend(Matcher::run(&wanted.0, name)?),
            (Some(name), None) if !made.matches(name) => return None,
            (Some(_), None) => {}
            (None, None) => {
                let ([a, b], [y, z]) =
                    ([wanted.prefix(), made.prefix()], [wanted.suffix(), made.suffix()]);
                if !(a.starts_with(b) || b.starts_with(a)) || !(y.ends_with(z) || z.ends_with(y)) {
                    return None;
                }
            }
        }
    }
    Some(Overlap { captures, is_below: glob.len() > made.len() })
}

/// A backtracking match, in which earlier wildcards take as much as they can.
struct Matcher<'a> {
    text: &'a str,
    captured: Vec<(&'a str, &'a str)>,
    /// The states from which the rest did not match: the tokens left, the position, and the
    /// captures that those tokens repeat.
    dead_ends: HashSet<(usize, usize, Vec<&'a str>)>,
}

impl<'a> Matcher<'a> {
    fn run(tokens: &'a [Token], text: &'a str) -> Option<Captures> {
        let mut matcher = Self { text, captured: Vec::new(), dead_ends: HashSet::new() };
        let owned = |&(name, text): &(&str, &str)| (name.into(), text.into());
        matcher.matches(tokens, 0).then(|| matcher.captured.iter().map(owned).collect())
    }

    fn matches(&mut self, tokens: &'a [Token], at: usize) -> bool {
        let rest = &self.text[at..];
        let Some((token, later)) = tokens.split_first() else { return rest.is_empty() };
        let known = match token {
            Token::Literal(text) => Some(text.as_str()),
            Token::Capture(name) => self.captured.iter().find(|it| it.0 == name).map(|it| it.1),
            _ => None,
        };
        if let Some(known) = known {
            return rest.starts_with(known) && self.matches(later, at + known.len());
        }
        // As in a shell, no wildcard matches the dot in front of a hidden file.
        let is_hidden = rest.starts_with('.') && (at == 0 || self.text[..at].ends_with('/'));
        let name = &rest[..rest.find('/').unwrap_or(rest.len())];
        let is_repeated =
            |name: &str| later.iter().any(|it| matches!(it, Token::Capture(it) if it == name));
        let repeated = self.captured.iter().filter(|it| is_repeated(it.0)).map(|it| it.1);
        let state = (tokens.len(), at, repeated.collect());
        if self.dead_ends.contains(&state) {
            return false;
        }
        let is_match = match token {
            Token::Folders => {
                self.matches(later, at)
                    || (!is_hidden
                        && name.len() < rest.len()
                        && self.matches(tokens, at + name.len() + 1))
            }
            _ if is_hidden => false,
            Token::One(pattern) => name.chars().next().map(char::len_utf8).is_some_and(|length| {
                pattern.matches(&name[..length]) && self.matches(later, at + length)
            }),
            _ => (0..=name.len()).rev().filter(|&it| name.is_char_boundary(it)).any(|length| {
                let Token::Capture(capture) = token else {
                    return self.matches(later, at + length);
                };
                self.captured.push((capture, &name[..length]));
                let is_match = length > 0 && self.matches(later, at + length);
                if !is_match {
                    self.captured.pop();
                }
                is_match
            }),
        };
        if !is_match {
            self.dead_ends.insert(state);
        }
        is_match
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::language::placeholders::{Globals, Scope, Values};

    fn glob(text: &str) -> Glob {
        let (globals, values) = (Globals::new(<_>::default(), <_>::default()), Values::default());
        let segments =
            Scope { globals: &globals, values: &values, files: None }.segments(text, true);
        Glob::new(&segments.unwrap(), |base| if base.is_empty() { ".".into() } else { base.into() })
            .unwrap()
    }

    #[test]
    fn captures_take_what_they_can_within_one_name() {
        for (pattern, path, expected) in [
            ("{s}_{lane}.fq", "a_b_L1.fq", Some("a_b L1")),
            ("{a}_{b}/{a}.fq", "x_y_z/x.fq", Some("x y_z")),
            ("{s}/{s}.fq", "a/b.fq", None),
            ("{s}.fq", "d/a.fq", None),
            ("{s}.fq", ".a.fq", None),
            ("x{s}.fq", "x.fq", None),
            ("**/{s}_R[12].?q", "p/q/é_R2.fq", Some("é")),
            ("**/*.fq", ".git/a.fq", None),
            ("**", "a/b", Some("")),
            ("[]!]*", "]", Some("")),
        ] {
            let captured = glob(pattern).captures(path);
            let texts =
                captured.map(|all| Vec::from_iter(all.into_iter().map(|it| it.1)).join(" "));
            assert_eq!(texts.as_deref(), expected, "{pattern} on {path}");
        }
        assert_eq!(glob(&("*a".repeat(30) + "b")).captures(&"a".repeat(200)), None);
    }
}
