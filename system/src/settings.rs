//! Reading TOML settings files, with errors that name the line.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use xce_model::text::{printable, suggestion};
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

const FILE_BYTES: u64 = 16 << 20;

/// A settings file's text, kept so that an error can name its line.
pub struct SettingsFile {
    path: PathBuf,
    text: String,
}

impl SettingsFile {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| invalid!("cannot read {}: {error}", path.display()))?;
        if text.len() as u64 > FILE_BYTES {
            return Err(invalid!("{} is larger than {}", path.display(), Size(FILE_BYTES)));
        }
        Ok(Self { path: path.into(), text })
    }

    /// Parses the file. An error names the file and the line, quotes the line, and suggests the
    /// nearest known key.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        toml::from_str(&self.text).map_err(|error| {
            self.error_at(error.span().map(|span| span.start), &with_suggestion(error.message()))
        })
    }

    /// An error at a byte offset in the file.
    fn error_at(&self, offset: Option<usize>, message: &str) -> Invalid {
        let (path, message) = (self.path.display(), printable(message.trim()));
        let Some(before) = offset.and_then(|offset| self.text.get(..offset)) else {
            return invalid!("{path}: {message}");
        };
        let number = before.matches('\n').count();
        let line = self.text.lines().nth(number).unwrap_or_default();
        let line: String = line.trim_start_matches('\u{feff}').trim().chars().take(200).collect();
        invalid!("{path}:{}: {message}\n    {}", number + 1, printable(line.replace('\t', " ")))
    }

    /// An error about a value that parsed but cannot be used. `keys` leads to it from the top of
    /// the file, with a number for an entry of a list: `["queue", "1", "name"]`.
    pub fn error_in(&self, keys: &[&str], message: &str) -> Invalid {
        let offset = toml::de::DeTable::parse(&self.text).ok().and_then(|table| {
            let (first, rest) = keys.split_first()?;
            let mut value = table.get_ref().get(*first)?;
            for key in rest {
                let inner = match key.parse::<usize>() {
                    Ok(index) => value.get_ref().get(index),
                    Err(_) => value.get_ref().get(*key),
                };
                value = inner.unwrap_or(value);
            }
            Some(value.span().start)
        });
        self.error_at(offset, message)
    }

    /// Takes each of these paths from the file relative to the file's folder.
    pub fn resolve_all<'a>(&self, paths: impl Iterator<Item = &'a mut PathBuf>) {
        for path in paths {
            *path = self.resolve(path);
        }
    }

    /// A path from the file, taken relative to the file's folder.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let joined = match (path.strip_prefix("~"), dirs::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.path.parent().unwrap_or(Path::new("")).join(path),
        };
        std::path::absolute(&joined).unwrap_or(joined)
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a pointer to the nearest.
fn with_suggestion(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let kind = [("unknown field", "key"), ("unknown variant", "value")]
        .into_iter()
        .find(|(prefix, _)| message.starts_with(prefix));
    match (kind, quoted.next()) {
        (Some((_, kind)), Some(wrong)) => match suggestion(wrong, quoted.clone()) {
            near if near.is_empty() => {
                let known = quoted.collect::<Vec<_>>().join(", ");
                format!("unknown {kind} `{wrong}`; the known ones are {known}")
            }
            near => format!("unknown {kind} `{wrong}`{near}"),
        },
        _ if message.starts_with("invalid type: map, expected a sequence") => {
            "this is a list, so each entry goes under [[double brackets]]".into()
        }
        _ => message.into(),
    }
}

#[cfg(test)]
mod tests {
    use xce_model::worker_settings::{Scalar, WorkerSettings};

    use super::*;

    fn file(text: &str) -> SettingsFile {
        SettingsFile { path: "worker.conf".into(), text: text.into() }
    }

    #[test]
    fn an_unknown_key_gets_its_line_and_the_nearest_name() {
        let error = file("cpus = 2\n\nprolgo = 'x'\n").parse::<WorkerSettings>().unwrap_err();
        assert_eq!(
            error.0,
            "worker.conf:3: unknown key `prolgo`; did you mean `prolog`?\n    prolgo = 'x'"
        );
    }

    #[test]
    fn a_bare_size_is_refused_with_the_remedy() {
        let error = file("mem = 4096").parse::<WorkerSettings>().unwrap_err();
        assert!(error.0.starts_with("worker.conf:1: the size 4096 has no unit"), "{error}");
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let clean = "mem = '4G'\ngpus = [3, '7']\n[labels]\nrack = 7\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let settings: WorkerSettings = file(clean).parse().unwrap();
        assert_eq!(settings.labels["rack"], Scalar("7".into()));
        assert_eq!(file(&windows).parse(), Ok(settings.clone()));
        assert_eq!(file(&toml::to_string(&settings).unwrap()).parse(), Ok(settings));
    }

    #[test]
    fn a_later_check_can_point_into_a_list() {
        let file = file("[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'\n");
        assert!(file.error_in(&["queue", "1", "name"], "bad").0.starts_with("worker.conf:4: bad"));
    }
}
