//! Reading a shell script far enough to know its commands, their words, and the quotes around each
//! placeholder. Any text can be read: what the shell would refuse is only described less well.

mod words;

use std::ops::Range;

/// Stands for a placeholder in the text that is read. No command can hold this character.
pub const SLOT: char = '\0';
const MOST_DEPTH: usize = 64;
/// The words that may stand in front of a command's name.
const LEADING_KEYWORDS: [&str; 10] =
    ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "time"];
/// The words that open a compound command, each with the word that closes it.
const COMPOUNDS: [(&str, &str); 7] = [
    ("{", "}"),
    ("if", "fi"),
    ("case", "esac"),
    ("for", "done"),
    ("select", "done"),
    ("while", "done"),
    ("until", "done"),
];
const CLOSERS: [&str; 4] = ["}", "fi", "esac", "done"];

#[derive(Debug, Default)]
pub struct Script {
    /// The simple commands, in the order in which they start.
    pub commands: Vec<Command>,
    pub slots: Vec<Slot>,
    /// The commands that `&` starts, up to and without the `&`.
    pub background: Vec<Range<usize>>,
    /// The `&&` operators that no `||` follows in their list.
    pub ands: Vec<And>,
    /// The functions' names, each with the position of the last simple command in its body.
    pub functions: Vec<(String, usize)>,
    /// The script has something other than simple commands joined by `;`, `&&` and line ends.
    pub is_intricate: bool,
}

#[derive(Debug)]
pub struct And {
    /// The operator's place in the text.
    pub at: usize,
    /// The position of the last simple command in front of the operator.
    pub command: usize,
    /// The position of the words in front of the operator, which may close a compound command.
    pub end: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Command {
    pub words: Vec<Word>,
    pub span: Range<usize>,
    /// The position of the command that reads this one's output through a pipe.
    pub piped_to: Option<usize>,
    /// The command is within parentheses or backticks.
    pub is_nested: bool,
}

#[derive(Debug, Default)]
pub struct Word {
    pub parts: Vec<Part>,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Argument,
    /// The word follows `<`.
    Read,
    /// The word follows `>` or the like.
    Written,
    /// The word is the text of a here-document or a here-string.
    Document,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Part {
    Bare(String),
    Quoted(String),
    Variable(String),
    /// `${name:-text}`, `${name%text}` and the like.
    Modified {
        name: String,
        operator: &'static str,
        operand: String,
    },
    /// A position in [`Script::slots`].
    Slot(usize),
    /// Text that is known only when the script runs.
    Computed,
}

#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub quoting: Quoting,
    /// The positions of the command and of its word, unless the slot is in a comment.
    pub word: Option<(usize, usize)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    Bare,
    Single,
    /// Within `$'...'`.
    Escaping,
    Double,
    Comment,
    Arithmetic,
    Document,
    /// Within a here-document whose delimiter is quoted, where nothing is expanded.
    LiteralDocument,
}

impl Word {
    /// The word's text, unless part of it is filled in later.
    pub fn literal(&self) -> Option<String> {
        let texts = self.parts.iter().map(|part| match part {
            Part::Bare(text) | Part::Quoted(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    /// The text that the word starts with, outside quotes.
    pub fn start(&self) -> &str {
        if let Some(Part::Bare(text)) = self.parts.first() { text } else { "" }
    }

    /// The name of the variable, if the word has the form `NAME=...`.
    pub fn assigned(&self) -> Option<&str> {
        let (name, _) = self.start().split_once('=')?;
        (!name.is_empty() && name.bytes().all(is_in_identifier)).then_some(name)
    }

    fn is_one_of(&self, keywords: &[&str]) -> bool {
        self.parts.len() == 1 && self.role == Role::Argument && keywords.contains(&self.start())
    }

    fn push(&mut self, text: &str, is_quoted: bool) {
        match (self.parts.last_mut(), is_quoted) {
            (Some(Part::Quoted(last)), true) | (Some(Part::Bare(last)), false) => {
                last.push_str(text)
            }
            (_, true) => self.parts.push(Part::Quoted(text.into())),
            (_, false) => self.parts.push(Part::Bare(text.into())),
        }
    }
}

impl Command {
    /// The command's name and its arguments, each with its position among the words.
    pub fn arguments(&self) -> impl Iterator<Item = (usize, &Word)> {
        let words = self.words.iter().enumerate().filter(|(_, word)| word.role == Role::Argument);
        words.skip_while(|(_, word)| word.is_one_of(&LEADING_KEYWORDS) || word.assigned().is_some())
    }

    /// The command's name without its folders, or nothing if that is not written out.
    pub fn program(&self) -> String {
        self.arguments().next().map(|(_, word)| base_name(word)).unwrap_or_default()
    }
}

pub fn base_name(word: &Word) -> String {
    word.literal().unwrap_or_default().rsplit('/').next().unwrap_or_default().into()
}

pub fn is_in_identifier(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

impl Script {
    pub fn parse(text: &str) -> Self {
        let mut parser = Parser { text, ..Parser::default() };
        parser.list(None);
        parser.script
    }
}

#[derive(Default)]
struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    script: Script,
    /// The here-documents that start on the next line: the command, the delimiter, and its quoting.
    documents: Vec<(usize, String, Quoting)>,
    /// The parser is within `[[ ... ]]`, whose operators join no commands.
    is_in_test: bool,
}

/// The state of one list of commands.
#[derive(Default)]
struct List {
    /// The command that is being read.
    command: Option<usize>,
    /// The command whose output the next one reads.
    piped: Option<usize>,
    /// The latest simple command, which may be in a subshell.
    last: Option<usize>,
    chain: Chain,
    /// The chains of the compound commands that are open, each with the word that closes it.
    outer: Vec<(&'static str, Chain)>,
    /// The chain goes on past the line's end.
    is_continued: bool,
    /// A closing parenthesis has just been read.
    follows_parenthesis: bool,
}

/// The commands that `|`, `&&` and `||` join.
#[derive(Default)]
struct Chain {
    start: Option<usize>,
    /// The chain has the likes of an array or a pattern, so it may start elsewhere.
    is_uncertain: bool,
    /// The name of the function that the chain defines.
    function: Option<String>,
    ands: Vec<And>,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    fn eat(&mut self, text: &str) -> bool {
        let is_there = self.rest().starts_with(text);
        self.at += if is_there { text.len() } else { 0 };
        is_there
    }

    fn eat_any(&mut self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.eat(text))
    }

    /// Reads commands up to and including `closer`, and returns the last simple one.
    fn list(&mut self, closer: Option<char>) -> Option<usize> {
        if self.depth == MOST_DEPTH {
            return None;
        }
        self.depth += 1;
        self.script.is_intricate |= closer.is_some();
        let mut list = List::default();
        while let Some(next) = self.peek() {
            let start = self.at;
            if Some(next) == closer {
                self.at += 1;
                break;
            } else if self.eat_any(&[" ", "\t", "\\\n"]) {
            } else if next == '#' {
                let comment = self.rest().split('\n').next().unwrap_or_default();
                self.at += comment.len();
                let slot = Slot { quoting: Quoting::Comment, word: None };
                self.script.slots.extend(comment.matches(SLOT).map(|_| slot));
            } else if self.eat("\n") {
                self.read_documents();
                if !list.is_continued && !self.is_in_test {
                    self.end_chain(&mut list);
                }
            } else if self.eat(";") {
                self.end_chain(&mut list);
            } else if self.eat_any(&["&&", "||"]) {
                self.script.is_intricate |= next == '|';
                match list.last.filter(|_| !self.is_in_test) {
                    Some(_) if next == '|' => list.chain.ands.clear(),
                    Some(command) => {
                        list.chain.ands.push(And { at: start, command, end: list.command })
                    }
                    None => {}
                }
                (list.command, list.is_continued, list.follows_parenthesis) = (None, true, false);
            } else if self.eat_any(&["|&", "|"]) {
                self.script.is_intricate = true;
                (list.piped, list.is_continued) = (list.command.take(), true);
                list.follows_parenthesis = false;
            } else if !self.rest().starts_with("&>") && self.eat("&") {
                self.script.is_intricate = true;
                match list.chain.start.filter(|_| !list.chain.is_uncertain) {
                    Some(first) => self.script.background.push(first..start),
                    None => list.chain.ands.clear(),
                }
                self.end_chain(&mut list);
            } else if !self.rest().starts_with("((") && self.eat("(") {
                self.subshell(&mut list, start);
            } else if self.eat(")") {
                self.script.is_intricate = true;
                self.end_chain(&mut list);
                list.chain.is_uncertain = list.outer.last().is_none_or(|(it, _)| *it != "esac");
            } else {
                self.word_or_redirection(&mut list, closer);
            }
        }
        self.end_chain(&mut list);
        self.depth -= 1;
        list.last
    }

    /// Reads what follows a `(`, which may also belong to a function, an array or a pattern.
    fn subshell(&mut self, list: &mut List, start: usize) {
        let command = list.command.take().map(|it| &self.script.commands[it]);
        list.chain.is_uncertain |= command.is_some_and(|it| {
            it.arguments().next().is_some() || it.words.iter().any(|word| word.assigned().is_some())
        });
        let is_empty = self.rest().trim_start().starts_with(')');
        if let Some(name) = command.filter(|_| is_empty).map(Command::program) {
            list.chain.function = Some(name).filter(|it| !it.is_empty() && !it.ends_with('='));
        }
        list.chain.start.get_or_insert(start);
        list.last = self.list(Some(')')).or(list.last);
        list.is_continued = is_empty && list.chain.function.is_some();
        (list.piped, list.follows_parenthesis) = (None, true);
    }

    fn end_chain(&mut self, list: &mut List) {
        self.script.ands.append(&mut list.chain.ands);
        *list = List { last: list.last, outer: std::mem::take(&mut list.outer), ..List::default() };
    }

    /// Keeps track of the compound commands that a command's newest word opens or closes.
    fn follow_keywords(&mut self, list: &mut List, position: usize, start: usize) {
        let words = &self.script.commands[position].words;
        let Some((word, earlier)) = words.split_last() else { return };
        let is_keyword = |it: &Word| it.is_one_of(&LEADING_KEYWORDS) || it.is_one_of(&CLOSERS);
        let is_leading = earlier.iter().all(is_keyword) && !self.is_in_test;
        if std::mem::take(&mut list.follows_parenthesis) && word.role == Role::Argument {
            list.chain.is_uncertain |= !word.is_one_of(&CLOSERS);
        }
        if self.is_in_test {
            self.is_in_test = !word.is_one_of(&["]]"]);
        } else if is_leading && word.is_one_of(&CLOSERS) {
            self.script.ands.append(&mut list.chain.ands);
            match list.outer.pop_if(|(closer, _)| *closer == word.start()) {
                Some((_, outer)) => list.chain = outer,
                None => list.chain.is_uncertain = true,
            }
            self.script.functions.extend(list.chain.function.take().zip(list.last));
        } else if is_leading && word.is_one_of(&["then", "elif", "else", "do"]) {
            self.script.ands.append(&mut std::mem::take(&mut list.chain).ands);
        } else {
            list.chain.start.get_or_insert(start);
            let opened = COMPOUNDS.iter().find(|(it, _)| is_leading && word.is_one_of(&[it]));
            if let Some((_, closer)) = opened {
                list.outer.push((closer, std::mem::take(&mut list.chain)));
            } else if word.role == Role::Argument {
                self.is_in_test = is_leading && word.is_one_of(&["[["]);
                list.last = Some(position);
            }
            // The name in `function NAME { ... }` is followed by a new command.
            if matches!(earlier, [only] if only.is_one_of(&["function"])) {
                (list.chain.function, list.chain.is_uncertain) = (word.literal(), true);
                (list.command, list.is_continued) = (None, true);
            }
        }
    }

    /// Reads a redirection's operator, if one is next. Returns the role of the word that follows, and
    /// whether that word is the delimiter of a here-document.
    fn redirection(&mut self) -> (Role, bool) {
        if self.rest().starts_with("<(") || self.rest().starts_with(">(") {
            (Role::Argument, false)
        } else if self.eat("<<<") {
            (Role::Document, false)
        } else if self.eat_any(&["<<-", "<<"]) {
            (Role::Document, true)
        } else if self.eat_any(&["&>>", "&>", ">>", ">|", ">&", "<>", "<&", ">"]) {
            (Role::Written, false)
        } else if self.eat("<") {
            (Role::Read, false)
        } else {
            (Role::Argument, false)
        }
    }

    fn word_or_redirection(&mut self, list: &mut List, closer: Option<char>) {
        let (start, commands) = (self.at, &mut self.script.commands);
        let command = *list.command.get_or_insert_with(|| {
            commands.push(Command {
                span: start..start,
                is_nested: self.depth > 1,
                ..Command::default()
            });
            commands.len() - 1
        });
        if let Some(writer) = list.piped.take() {
            commands[writer].piped_to = Some(command);
        }
        let past_digits = self.rest().trim_start_matches(|it: char| it.is_ascii_digit());
        if past_digits.starts_with(['<', '>']) && !past_digits[1..].starts_with('(') {
            self.at = self.text.len() - past_digits.len();
        }
        let (role, is_delimiter) = self.redirection();
        let operator = &self.text[start..self.at];
        let is_duplication = operator.ends_with(">&") && self.rest().starts_with(['1', '2']);
        let is_common = is_duplication || ["", "<", ">", ">>", "2>", "2>>"].contains(&operator);
        self.script.is_intricate |= !is_common;
        while role != Role::Argument && self.eat_any(&[" ", "\t"]) {}
        let word = Word { role, ..self.word(command, closer) };
        if is_delimiter {
            let is_quoted = word.parts.iter().any(|part| matches!(part, Part::Quoted(_)));
            let quoting = if is_quoted { Quoting::LiteralDocument } else { Quoting::Document };
            self.documents.push((command, word.literal().unwrap_or_default(), quoting));
        }
        let (position, command) = (command, &mut self.script.commands[command]);
        let is_leading = command.words.iter().all(|word| word.is_one_of(&LEADING_KEYWORDS));
        if is_leading && !command.words.is_empty() {
            command.span.start = start;
        }
        list.is_continued = false;
        command.span.end = self.at;
        command.words.push(if is_delimiter { Word { role, parts: Vec::new() } } else { word });
        self.follow_keywords(list, position, start);
    }
}
