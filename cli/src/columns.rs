//! Letting the user choose a listing's columns.

use clap::Args;
use xce_model::json::ToJson;
use xce_model::text::suggestion;
use xce_model::{Invalid, invalid};

use crate::table::Table;
use crate::{CommandResult, GlobalOptions, print, status};

#[derive(Args, Default)]
pub struct Columns {
    /// The columns to print, by heading. With + in front, they are added to the usual ones
    #[arg(
        id = "columns",
        short = 'o',
        long = "columns",
        value_name = "NAME",
        value_delimiter = ','
    )]
    names: Vec<String>,
    /// Prints only the rows
    #[arg(long)]
    no_headings: bool,
}

impl Columns {
    /// The positions of the chosen columns among `headings`, of which the first `usual` are the
    /// default, and a table for them.
    pub fn choose(
        &self,
        global: &GlobalOptions,
        headings: &[&str],
        usual: usize,
    ) -> Result<(Vec<usize>, Table), Invalid> {
        if global.json && !self.names.is_empty() {
            return Err(invalid!("--columns cannot go with --json, which has every field"));
        }
        let plain = |name: &str| name.trim().to_lowercase().replace([' ', '-'], "_");
        let known = Vec::from_iter(headings.iter().copied().map(plain));
        let position = |name: &String| {
            let name = plain(name.trim_start_matches('+'));
            known.iter().position(|it| *it == name).ok_or_else(|| {
                let near = suggestion(&name, known.iter().map(String::as_str));
                invalid!(
                    "there is no column {name:?}{near}\n    The columns are {}",
                    known.join(", ")
                )
            })
        };
        let mut chosen = self.names.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        if self.names.first().is_none_or(|first| first.starts_with('+')) {
            // The last of the usual columns is free text, so it stays last.
            chosen.retain(|&added| added >= usual);
            chosen = (0..usual - 1).chain(chosen).chain([usual - 1]).collect();
        }
        let table = match self.no_headings {
            true => Table::without_headings(),
            false => Table::new(chosen.iter().map(|&column| headings[column])),
        };
        Ok((chosen, table))
    }

    /// Prints a whole listing, as JSON or as a table of the chosen columns.
    pub fn list<T: ToJson, const N: usize>(
        &self,
        global: &GlobalOptions,
        rows: &[T],
        headings: [&str; N],
        cells: impl Fn(&T) -> [String; N],
    ) -> CommandResult {
        let (chosen, mut table) = self.choose(global, &headings, N)?;
        if global.json {
            print::array(rows)?;
            return Ok(status::SUCCESS);
        }
        for row in rows.iter().map(cells) {
            table.push(chosen.iter().map(|&column| row[column].clone()));
        }
        table.print()?;
        Ok(status::SUCCESS)
    }
}
