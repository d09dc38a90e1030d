//! Reading one word: its quotes, its expansions, and the text of a here-document.

use super::{Parser, Part, Quoting, Role, SLOT, Slot, Word, is_in_identifier};

impl Parser<'_> {
    pub(super) fn word(&mut self, command: usize, closer: Option<char>) -> Word {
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
        if is_braced
            && !name.is_empty()
            && let Some((operator, operand)) = self.modifier()
        {
            return word.parts.push(Part::Modified { name: name.into(), operator, operand });
        }
        word.parts.push(Part::Computed);
        // A `#` here starts no comment. The rest of `${name:-default}` is read as part of the word.
        self.eat_any(&[":-", ":=", "#", "$"]);
    }

    /// Reads the rest of `${name:-text}` or the like, if its text is plain.
    fn modifier(&mut self) -> Option<(&'static str, String)> {
        let operator =
            [":-", ":=", ":?", "%%", "%"].into_iter().find(|it| self.rest().starts_with(it))?;
        let rest = &self.rest()[operator.len()..];
        let length = rest.find(|it: char| !it.is_alphanumeric() && !"_-./*".contains(it))?;
        if !rest[length..].starts_with('}') {
            return None;
        }
        self.at += operator.len() + length + 1;
        Some((operator, rest[..length].into()))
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

    pub(super) fn read_documents(&mut self) {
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
