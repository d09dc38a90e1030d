//! Reading a shell script far enough to know its commands, their words, and the quotes around each
//! placeholder. Any text can be read: what the shell would refuse is only described less well.

use std::ops::Range;

/// Stands for a placeholder in the text that is read. No command can hold this character.
pub const SLOT: char = '\0';
const MOST_DEPTH: usize = 64;
/// The words that may stand in front of a command's name.
const LEADING_KEYWORDS: [&str; 10] =
    ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "time"];
const COMPOUND_KEYWORDS: [&str; 12] =
    ["if", "elif", "while", "until", "for", "case", "select", "{", "}", "fi", "done", "esac"];

#[derive(Debug, Default)]
pub struct Script {
    /// The simple commands, in the order in which they start.
    pub commands: Vec<Command>,
    pub slots: Vec<Slot>,
    /// The lists of simple commands that `&` starts, up to and without the `&`.
    pub background: Vec<Range<usize>>,
    /// The simple commands that only `&&` and pipes join, by position, if there is an `&&`.
    pub and_lists: Vec<Vec<usize>>,
    /// The script has something other than simple commands joined by `;`, `&&` and line ends.
    pub is_intricate: bool,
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
        let mut parser =
            Parser { text, at: 0, depth: 0, script: Self::default(), documents: Vec::new() };
        parser.list(None);
        parser.script
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    script: Script,
    /// The here-documents that start on the next line: the command, the delimiter, and its quoting.
    documents: Vec<(usize, String, Quoting)>,
}

/// The state of one list of commands.
#[derive(Default)]
struct List {
    /// The command that is being read.
    command: Option<usize>,
    /// The command whose output the next one reads.
    piped: Option<usize>,
    /// Where the commands that `|`, `&&` and `||` join begin, and whether any of them is compound.
    chain: Option<usize>,
    is_compound: bool,
    /// The chain's commands, and which of `&&` and `||` it has.
    commands: Vec<usize>,
    has_and: bool,
    has_or: bool,
    /// The chain goes on past the line's end.
    is_continued: bool,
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

    /// Reads commands up to and including `closer`.
    fn list(&mut self, closer: Option<char>) {
        if self.depth == MOST_DEPTH {
            return;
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
                if !list.is_continued {
                    self.end_chain(&mut list);
                }
            } else if self.eat(";") {
                self.end_chain(&mut list);
            } else if self.eat_any(&["&&", "||"]) {
                self.script.is_intricate |= next == '|';
                *(if next == '|' { &mut list.has_or } else { &mut list.has_and }) = true;
                (list.command, list.is_continued) = (None, true);
            } else if self.eat_any(&["|&", "|"]) {
                self.script.is_intricate = true;
                (list.piped, list.is_continued) = (list.command.take(), true);
            } else if !self.rest().starts_with("&>") && self.eat("&") {
                self.script.is_intricate = true;
                self.script
                    .background
                    .extend(list.chain.filter(|_| !list.is_compound).map(|it| it..start));
                self.end_chain(&mut list);
            } else if !self.rest().starts_with("((") && self.eat_any(&["(", ")"]) {
                self.script.is_intricate = true;
                if next == '(' {
                    self.list(Some(')'));
                }
                list = List { is_compound: true, ..List::default() };
            } else {
                self.word_or_redirection(&mut list, closer);
            }
        }
        self.end_chain(&mut list);
        self.depth -= 1;
    }

    fn end_chain(&mut self, list: &mut List) {
        let list = std::mem::take(list);
        if list.has_and && !list.has_or && !list.is_compound && !list.is_continued {
            self.script.and_lists.push(list.commands);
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
        if list.commands.last() != Some(&command) {
            list.commands.push(command);
        }
        if let Some(writer) = list.piped.take() {
            commands[writer].piped_to = Some(command);
        }
        let past_digits = self.rest().trim_start_matches(|it: char| it.is_ascii_digit());
        if past_digits.starts_with(['<', '>']) && !past_digits[1..].starts_with('(') {
            self.at = self.text.len() - past_digits.len();
        }
        let is_substitution = self.rest().starts_with("<(") || self.rest().starts_with(">(");
        let (role, is_delimiter) = match () {
            _ if is_substitution => (Role::Argument, false),
            _ if self.eat("<<<") => (Role::Document, false),
            _ if self.eat_any(&["<<-", "<<"]) => (Role::Document, true),
            _ if self.eat_any(&["&>>", "&>", ">>", ">|", ">&", "<>", "<&", ">"]) => {
                (Role::Written, false)
            }
            _ if self.eat("<") => (Role::Read, false),
            _ => (Role::Argument, false),
        };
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
        let command = &mut self.script.commands[command];
        let is_leading = command.words.iter().all(|word| word.is_one_of(&LEADING_KEYWORDS));
        let opens_body =
            is_leading && word.is_one_of(&["then", "else", "do", "{"]) && list.chain.is_none();
        if !opens_body {
            list.chain.get_or_insert(start);
            list.is_compound |= is_leading && word.is_one_of(&COMPOUND_KEYWORDS);
        }
        if is_leading && !command.words.is_empty() {
            command.span.start = start;
        }
        list.is_continued = false;
        command.span.end = self.at;
        command.words.push(if is_delimiter { Word { role, parts: Vec::new() } } else { word });
    }

    fn word(&mut self, command: usize, closer: Option<char>) -> Word {
        let mut word = Word::default();
        if self.eat("((") {
            self.arithmetic(&mut word, command);
        }
        while let Some(next) = self.peek() {
            if self.eat_any(&["<(", ">("]) {
                self.substitution(&mut word, ')');
            } else if Some(next) == closer || " \t\n;&|<>()".contains(next) {
                break;
            } else if self.eat("$'") {
                self.quoted(&mut word, command, Quoting::Escaping);
                word.parts.push(Part::Computed);
            } else if self.eat("'") {
                self.quoted(&mut word, command, Quoting::Single);
            } else if self.eat("\"") {
                self.quoted(&mut word, command, Quoting::Double);
            } else {
                self.character(&mut word, command, Quoting::Bare);
            }
        }
        word
    }

    /// Reads up to and including the closing quote.
    fn quoted(&mut self, word: &mut Word, command: usize, quoting: Quoting) {
        word.push("", true);
        let quote = if quoting == Quoting::Double { "\"" } else { "'" };
        while self.peek().is_some() && !self.eat(quote) {
            self.character(word, command, quoting);
        }
    }

    /// Reads one character of a word, or the whole expansion that it starts.
    fn character(&mut self, word: &mut Word, command: usize, quoting: Quoting) {
        let Some(next) = self.peek() else { return };
        let text = &self.rest()[..next.len_utf8()];
        self.at += text.len();
        let expands = !matches!(quoting, Quoting::Single | Quoting::LiteralDocument);
        match next {
            SLOT => {
                let place = (command, self.script.commands[command].words.len());
                word.parts.push(Part::Slot(self.script.slots.len()));
                self.script.slots.push(Slot { quoting, word: Some(place) });
            }
            '\\' if expands => {
                self.script.is_intricate = true;
                if let Some(escaped) = self.peek().filter(|&it| it != SLOT) {
                    let text = &self.rest()[..escaped.len_utf8()];
                    self.at += text.len();
                    word.push(text.trim_matches('\n'), true);
                }
            }
            _ if quoting == Quoting::Escaping => word.push(text, true),
            '`' if expands => self.substitution(word, '`'),
            '$' if expands => self.expansion(word, command),
            _ => word.push(text, quoting != Quoting::Bare),
        }
    }

    /// Reads what follows a `$`.
    fn expansion(&mut self, word: &mut Word, command: usize) {
        if self.eat("((") {
            return self.arithmetic(word, command);
        } else if self.eat("(") {
            return self.substitution(word, ')');
        }
        let is_braced = self.eat("{");
        let length = self.rest().bytes().take_while(|&byte| is_in_identifier(byte)).count();
        let name = &self.rest()[..length];
        self.at += length;
        if !name.is_empty() && (!is_braced || self.eat("}")) {
            return word.parts.push(Part::Variable(name.into()));
        }
        word.parts.push(Part::Computed);
        // A `#` here starts no comment. The rest of `${name:-default}` is read as part of the word.
        self.eat_any(&[":-", ":=", "#", "$"]);
    }

    fn substitution(&mut self, word: &mut Word, closer: char) {
        self.list(Some(closer));
        word.parts.push(Part::Computed);
    }

    /// Reads up to and including the `))` that closes an arithmetic expression.
    fn arithmetic(&mut self, word: &mut Word, command: usize) {
        let mut open = 2;
        while let Some(next) = self.peek().filter(|_| open > 0) {
            open += i32::from(next == '(') - i32::from(next == ')');
            if next == SLOT {
                self.character(word, command, Quoting::Arithmetic);
            } else {
                self.at += next.len_utf8();
            }
        }
        word.parts.push(Part::Computed);
    }

    fn read_documents(&mut self) {
        for (command, delimiter, quoting) in std::mem::take(&mut self.documents) {
            let mut word = Word { role: Role::Document, parts: Vec::new() };
            while let Some(line) = self.rest().split_inclusive('\n').next() {
                let end = self.at + line.len();
                if line.trim() == delimiter {
                    self.at = end;
                    break;
                }
                while self.at < end {
                    self.character(&mut word, command, quoting);
                }
            }
            self.script.commands[command].words.push(word);
        }
    }
}
