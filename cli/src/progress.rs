//! Progress bars.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Gives a progress bar the common look. The bar is cleared when it is dropped.
pub fn styled(bar: ProgressBar) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} [{elapsed}] {wide_msg}");
    bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}
