//! What users write: the workflow file, its placeholders and globs, and sample sheets.

pub mod document;
pub mod glob;
pub mod placeholders;
pub mod sheet;
pub mod source;
