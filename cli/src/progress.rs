//! Progress bars.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The look of every progress bar. It is cleared when it is dropped.
pub fn styled(bar: ProgressBar) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} [{elapsed}] {wide_msg}");
    bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}
