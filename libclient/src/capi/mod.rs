//! The C interface. `include/xce.h` is generated from these modules, comments included.
//!
//! Handles arrive as `Option<&T>` and leave as `Box<T>`, which have the layout of C pointers. All
//! other pointers go through [`pointers`], and all work that could fail or panic through
//! [`status::guard`].

#![allow(non_camel_case_types, reason = "these are the names that C sees")]

// The header follows this order.
mod pointers;
mod status;
mod strings;

mod client;
mod spec;
mod submit;
mod submit_queue;

mod job;
mod query;

mod attempt;

mod control;

mod admin;

mod output;
mod results;

mod graph;

mod events;

mod members;

mod tasks;

mod scheduler;
mod view;

#[cfg(test)]
mod tests;
