//! Accounts, and what they may hold and spend.

mod bill;
mod budgets;
mod fair_share;
mod guarantees;
mod limits;
mod members;

use serde_json::Value;

use crate::harness::Cluster;

/// The row of `xcectl accounts` with this name.
fn account(cluster: &Cluster, name: &str) -> Value {
    cluster.rows("accounts").into_iter().find(|row| row["name"] == name).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
