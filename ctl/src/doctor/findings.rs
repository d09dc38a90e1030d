//! The results of `xcectl doctor`'s checks.

use xce_cli::format::joined;

const NAMES_SHOWN: usize = 5;

/// The first few names, and the number of the rest.
pub fn some_names(names: &[&String]) -> String {
    let first = joined(names.iter().take(NAMES_SHOWN), ", ");
    match names.len().saturating_sub(NAMES_SHOWN) {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// The cluster works, but only for now or in part.
    Warning,
    Error,
}

#[derive(Debug)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub text: String,
    pub remedy: Option<String>,
}

/// The results of the checks. Every warning and error has a remedy.
#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, check: &'static str, text: impl ToString) {
        self.0.push(Finding { check, level: Level::Ok, text: text.to_string(), remedy: None });
    }

    pub fn add(
        &mut self,
        level: Level,
        check: &'static str,
        text: impl ToString,
        remedy: impl ToString,
    ) {
        let (text, remedy) = (text.to_string(), Some(remedy.to_string()));
        self.0.push(Finding { check, level, text, remedy });
    }

    /// Records that a check has passed, unless the check already has a finding.
    pub fn ok_unless_reported(&mut self, check: &'static str, text: impl ToString) {
        if self.0.iter().all(|finding| finding.check != check) {
            self.ok(check, text);
        }
    }
}
