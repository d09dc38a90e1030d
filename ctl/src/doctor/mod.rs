//! `xcectl doctor`: what is wrong between this user and the cluster, and what to do about it.

mod controllers;
mod file;
mod hosts;

use serde_json::json;
use xce_cli::{Global, Outcome, print, status};
use xce_model::json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Level {
    Ok,
    /// The cluster works, but only for now or in part.
    Warning,
    Error,
}

#[derive(Debug)]
struct Finding {
    check: &'static str,
    level: Level,
    text: String,
    remedy: Option<String>,
}

/// The results of the checks. Every warning and error has a remedy.
#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, text: impl ToString) {
        self.0.push(Finding { check, level: Level::Ok, text: text.to_string(), remedy: None });
    }

    fn add(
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
    fn otherwise_ok(&mut self, check: &'static str, text: impl ToString) {
        if self.0.iter().all(|finding| finding.check != check) {
            self.ok(check, text);
        }
    }
}

/// Runs the checks in order, and stops at the first whose failure makes the rest impossible.
fn examine(global: &Global, findings: &mut Findings) -> Option<()> {
    let (access, tls) = file::examine(global.access.as_deref(), findings)?;
    controllers::examine(&access, &tls, findings)?;
    hosts::examine(global, findings);
    Some(())
}

pub fn run(global: &Global) -> Outcome {
    let mut findings = Findings::default();
    examine(global, &mut findings);
    let name = |level| ["ok", "warning", "error"][level as usize];
    if global.json {
        let row = |Finding { check, level, text, remedy }: &Finding| json!({ "check": check, "level": name(*level), "text": text, "remedy": remedy });
        print::array(&findings.0.iter().map(row).collect::<Vec<Value>>())?;
    } else {
        for Finding { check, level, text, remedy } in &findings.0 {
            print::line(format_args!("{:<8} {check:<12} {text}", name(*level)))?;
            remedy
                .iter()
                .try_for_each(|remedy| print::line(format_args!("{:22}Remedy: {remedy}", "")))?;
        }
    }
    Ok(status::of(findings.0.iter().all(|finding| finding.level != Level::Error)))
}
