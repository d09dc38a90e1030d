//! Taking measurements, and summing them up.

#[allow(dead_code, reason = "some benchmarks time from inside")]
pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = std::time::Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The value that this share of `samples` does not exceed.
pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The median, and the range in brackets.
pub fn spread(samples: &[f64], decimals: usize) -> String {
    let [median, least, most] = [0.5, 0.0, 1.0].map(|share| percentile(samples, share));
    format!("{median:.decimals$} ({least:.decimals$} to {most:.decimals$})")
}

/// Whether a part was named on the command line, or none was.
pub fn is_wanted(part: &str) -> bool {
    let mut named =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).peekable();
    named.peek().is_none() || named.any(|name| name == part)
}
