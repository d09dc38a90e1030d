//! Putting `{item}` and the like into paths, options and shell commands.

use std::borrow::Cow;
use std::fmt::Write;

use xce_model::text::suggestion;
use xce_model::{Invalid, invalid};

/// What the placeholders stand for in one step.
#[derive(Default, Clone, Copy)]
pub struct Placeholders<'a> {
    pub item: Option<&'a str>,
    /// Whether the item is the path of a file.
    pub is_path: bool,
    /// The step's inputs and outputs, which only a command can refer to.
    pub files: Option<[&'a [&'a str]; 2]>,
}

enum Piece<'a> {
    Text(&'a str),
    /// Words, and whether they are paths.
    Words(Vec<&'a str>, bool),
    /// A word in braces that is no placeholder.
    Unknown(&'a str),
}

impl<'a> Placeholders<'a> {
    /// What a placeholder stands for, or `None` if the name is no placeholder.
    fn look_up(&self, name: &str) -> Option<Result<Piece<'a>, Invalid>> {
        let item = || self.item.ok_or_else(|| invalid!("{{{name}}} needs `each`"));
        let stem = |item: &'a str| std::path::Path::new(item).file_stem()?.to_str();
        Some(match (name, self.files) {
            ("item", _) => item().map(|item| Piece::Words(vec![item], self.is_path)),
            ("stem", _) => item().map(|item| Piece::Words(vec![stem(item).unwrap_or(item)], false)),
            ("inputs" | "input", Some([inputs, _])) => Ok(Piece::Words(inputs.into(), true)),
            ("outputs" | "output", Some([_, outputs])) => Ok(Piece::Words(outputs.into(), true)),
            _ => return None,
        })
    }

    /// Splits a template at its placeholders. `${item}` is left to the shell, and `{{item}}` stands
    /// for the text `{item}`.
    fn split(&self, template: &'a str) -> Result<Vec<Piece<'a>>, Invalid> {
        let (mut pieces, mut done) = (Vec::new(), 0);
        for (open, _) in template.match_indices('{') {
            let rest = &template[open + 1..];
            let name =
                &rest[..rest.find(|it: char| !it.is_ascii_alphabetic()).unwrap_or(rest.len())];
            let (before, end) = (&template[..open], open + name.len() + 2);
            if name.is_empty() || !rest[name.len()..].starts_with('}') || before.ends_with('$') {
                continue;
            }
            let (span, piece) = match self.look_up(name) {
                Some(_) if before.ends_with('{') && template[end..].starts_with('}') => {
                    (open - 1..end + 1, Piece::Text(&template[open..end]))
                }
                Some(piece) => (open..end, piece?),
                None => (open..end, Piece::Unknown(&template[open..end])),
            };
            pieces.extend([Piece::Text(&template[done..span.start]), piece]);
            done = span.end;
        }
        pieces.push(Piece::Text(&template[done..]));
        Ok(pieces)
    }

    /// Fills in an option's value. `escape` is applied to each value that is put in.
    pub fn text(
        &self,
        template: &'a str,
        escape: impl Fn(&str) -> String,
    ) -> Result<String, Invalid> {
        let text = |piece| match piece {
            Piece::Text(text) | Piece::Unknown(text) => Cow::from(text),
            Piece::Words(words, _) => escape(&words.join(" ")).into(),
        };
        Ok(self.split(template)?.into_iter().map(text).collect())
    }

    /// Fills in a path, in which any other word in braces can only be a mistake.
    pub fn path(
        &self,
        template: &'a str,
        escape: impl Fn(&str) -> String,
    ) -> Result<String, Invalid> {
        for piece in self.split(template)? {
            if let Piece::Unknown(name) = piece {
                let near = suggestion(name, ["{item}", "{stem}"]);
                return Err(invalid!("a path knows {{item}} and {{stem}}, and not {name}{near}"));
            }
        }
        self.text(template, escape)
    }

    /// Fills in a shell command. Each value stays one word, inside quotes or out.
    ///
    /// A value with any character that a shell might act on is assigned to a variable in front of
    /// the command. So the shell never parses it, even where [`Quoting`] misreads the command.
    pub fn command(&self, template: &'a str) -> Result<String, Invalid> {
        let (mut assignments, mut command, mut variables) = (String::new(), String::new(), 0);
        let mut quoting = Quoting::default();
        let pieces = self.split(template)?;
        for (position, piece) in pieces.iter().enumerate() {
            let (words, are_paths) = match piece {
                Piece::Text(text) | Piece::Unknown(text) => {
                    quoting.read(text);
                    command += text;
                    continue;
                }
                Piece::Words(words, are_paths) => (words, *are_paths),
            };
            // A bare word would lengthen `$name`, or make a descriptor of `2>`.
            let in_name = |it: char| it.is_ascii_alphanumeric() || it == '_';
            let would_merge = command.trim_end_matches(in_name).ends_with('$')
                || matches!(pieces.get(position + 1), Some(Piece::Text(next)) if next.starts_with(['<', '>']));
            let (separator, open, close) = quoting.context().syntax();
            for (position, word) in words.iter().enumerate() {
                let lead = if are_paths && word.starts_with('-') { "./" } else { "" };
                command += if position > 0 { separator } else { "" };
                let is_plain = |it: char| it.is_alphanumeric() || "_-./:@%+".contains(it);
                if !word.is_empty() && word.chars().all(is_plain) && !would_merge {
                    command.extend([lead, word]);
                } else {
                    variables += 1;
                    let _ = write!(
                        assignments,
                        "xce_{variables}='{lead}{}'; ",
                        word.replace('\'', r"'\''")
                    );
                    let _ = write!(command, "{open}${{xce_{variables}}}{close}");
                }
            }
            quoting.read("x");
        }
        Ok(assignments + &command)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum QuoteContext {
    /// Outside all quotes, which includes the inside of `(...)` and `$(...)`.
    Bare,
    Backticks,
    Single,
    Double,
    Comment,
    HereDocument,
}

impl QuoteContext {
    /// What goes between two words, and before and after a variable.
    fn syntax(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Bare | Self::Backticks | Self::Comment => (" ", "\"", "\""),
            Self::Single => ("' '", "'\"", "\"'"),
            Self::Double => ("\" \"", "", ""),
            Self::HereDocument => (" ", "", ""),
        }
    }
}

/// Follows a shell command far enough to know which quotes are open.
#[derive(Default)]
struct Quoting {
    open: Vec<QuoteContext>,
    line: String,
    is_escaped: bool,
    /// The word that ends the here-document which is open, or starts on the next line.
    delimiter: Option<String>,
}

impl Quoting {
    fn context(&self) -> QuoteContext {
        self.open.last().copied().unwrap_or(QuoteContext::Bare)
    }

    fn read(&mut self, text: &str) {
        use QuoteContext::*;
        for (offset, character) in text.char_indices() {
            let last = self.line.chars().next_back();
            let is_escaped = std::mem::take(&mut self.is_escaped);
            match (self.context(), character) {
                _ if is_escaped => {}
                (Single, '\'') | (Double, '"') | (Backticks, '`') | (Bare, ')') => {
                    self.open.pop();
                }
                (HereDocument, '\n') if self.delimiter.as_deref() == Some(self.line.trim()) => {
                    self.open.pop();
                    self.delimiter = None;
                }
                (Comment | Bare, '\n') => {
                    self.open.pop_if(|context| *context == Comment);
                    let is_inside = self.open.contains(&HereDocument);
                    if self.delimiter.is_some() && !is_inside {
                        self.open.push(HereDocument);
                    }
                }
                (Single | Comment, _) => {}
                (_, '\\') => self.is_escaped = true,
                (_, '`') => self.open.push(Backticks),
                (Double | HereDocument, '(') if last == Some('$') => self.open.push(Bare),
                (Double | HereDocument, _) => {}
                (_, '(') => self.open.push(Bare),
                (_, '\'') => self.open.push(Single),
                (_, '"') => self.open.push(Double),
                (_, '#') if last.is_none_or(char::is_whitespace) => self.open.push(Comment),
                (_, '<') if last == Some('<') => {
                    let rest = text[offset + 1..].trim_start_matches(['-', ' ', '\'', '"', '\\']);
                    let word = rest.split(|it: char| !it.is_alphanumeric() && it != '_').next();
                    // A number after `<<` is the right side of a shift, and starts no
                    // here-document.
                    self.delimiter =
                        word.filter(|word| word.starts_with(char::is_alphabetic)).map(Into::into);
                }
                _ => {}
            }
            match character {
                '\n' => self.line.clear(),
                _ => self.line.push(character),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(template: &str, values: Placeholders) -> String {
        let command = values.command(template).unwrap();
        let output = std::process::Command::new("sh").args(["-c", &command]).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn a_value_stays_one_word_in_any_quotes() {
        let items = [
            "plain",
            "",
            "a  b",
            "it's \"so\"",
            "$(echo no) `echo no` $HOME",
            "*",
            "a\nb; #",
            "é\\",
        ];
        let templates = [
            "printf '<%s>' {item}",
            "printf '<%s>' \"{item}\"",
            "printf '<%s>' '{item}'",
            "printf %s \"$(printf '<%s>' {item})\"",
            "printf %s \"`printf '<%s>' {item}`\"",
            ": \\' \"'\" # it's\nprintf '<%s>' {item}",
            "cat <<END | head -c -1\n<{item}>\nEND\n",
            ": <<END\nit's\nEND\nprintf '<%s>' {item}",
            "unset v; printf '<%s>' $v{item}",
        ];
        for (item, template) in items.into_iter().flat_map(|item| templates.map(|it| (item, it))) {
            let values = Placeholders { item: Some(item), ..Placeholders::default() };
            assert_eq!(run(template, values), format!("<{item}>"), "{template}");
        }
    }

    #[test]
    fn each_path_is_a_word_and_no_option() {
        let values =
            Placeholders { files: Some([&["a", "b c", "-n"], &[]]), ..Placeholders::default() };
        for list in ["{inputs}", "\"{inputs}\"", "'{inputs}'"] {
            assert_eq!(run(&format!("printf '<%s>' {list}"), values), "<a><b c><./-n>");
        }
    }

    #[test]
    fn other_braces_are_left_alone() {
        let values = Placeholders { item: Some("data/a.tar.gz"), ..Placeholders::default() };
        let command = values.command("awk '{print}' ${item} {{item}} {stem} {a,b} {").unwrap();
        assert_eq!(command, "awk '{print}' ${item} {item} a.tar {a,b} {");
        assert!(values.path("{itme}", str::to_owned).unwrap_err().0.ends_with("`{item}`?"));
        assert_eq!(Placeholders::default().command("{item}").unwrap_err().0, "{item} needs `each`");
    }
}
