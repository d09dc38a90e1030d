//! The web page of a busy cluster that has GPUs.

use super::driver::Driver;
use crate::harness::{Cluster, WITH_API};
use crate::web::run_in_chromium;

const ACCOUNTS: &str = "
[[account]]
name = 'institute'
members = ['*']

[[account]]
name = 'vision'
parent = 'institute'
members = ['*']
guaranteed = { gpus = 1 }
max = { gpus = 3 }
budget = { gpu_hours = 5000, period = 'month' }

[[account]]
name = 'genomics'
parent = 'institute'
members = ['*']
max = { cpus = 64 }
";

#[test]
fn the_page_draws_each_gpu_and_fits_every_screen() {
    let cluster = Cluster::without_workers(&format!("{WITH_API}{ACCOUNTS}"));
    let _worker = Driver::install(&cluster, 4).worker("");
    run_in_chromium(&cluster, "tour");
}
