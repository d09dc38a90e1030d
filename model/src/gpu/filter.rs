//! Which GPUs will do for a job.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::units::{Gpus, Size};

/// The conditions of `--gpu-model` and `--gpu-mem`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuFilter {
    /// The device must be one of these. Any will do if there are none.
    pub models: Vec<String>,
    /// The least memory that the job must have of each device.
    pub mem: Size,
    /// The job has named no number of GPUs, and takes the share of one that holds `mem`.
    pub sizes_the_share: bool,
}

impl GpuFilter {
    pub fn admits(&self, gpu: &Gpu, share: Gpus) -> bool {
        let is_wanted = |pattern: &String| names_model(pattern, &gpu.model);
        gpu.mem_of(share) >= self.mem
            && (self.models.is_empty() || self.models.iter().any(is_wanted))
    }

    /// The least share that holds the job's memory on each of these devices that could run it.
    pub fn share_among<'a>(&self, gpus: impl Iterator<Item = &'a Gpu>) -> Gpus {
        let whole = Gpus::whole(1);
        let smallest = gpus.filter(|gpu| self.admits(gpu, whole)).map(|gpu| gpu.mem.0).min();
        let Some(smallest) = smallest.filter(|&bytes| bytes > 0) else { return whole };
        let thousandths =
            (u128::from(self.mem.0) * u128::from(Gpus::DEVICE)).div_ceil(smallest.into());
        Gpus(thousandths.clamp(1, Gpus::DEVICE.into()) as u32)
    }
}

/// Shows the conditions in words that follow "a GPU".
impl fmt::Display for GpuFilter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let model =
            (!self.models.is_empty()).then(|| format!("of the model {}", self.models.join(" or ")));
        let mem = (self.mem.0 > 0).then(|| format!("with {} of memory for it", self.mem));
        f.write_str(&Vec::from_iter(model.into_iter().chain(mem)).join(" "))
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split(|it: char| !it.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Whether each word of the pattern is a word of the model, or several in a row. A part of a word
/// is not enough, or `a10` would get an A100, and `l4` an L40.
pub fn names_model(pattern: &str, model: &str) -> bool {
    let is_in_model =
        |wanted| (0..words(model).count()).any(|start| spells(words(model).skip(start), wanted));
    words(pattern).all(is_in_model)
}

/// Whether the first few of the words, run together, are `wanted`.
fn spells<'a>(words: impl Iterator<Item = &'a str>, mut wanted: &str) -> bool {
    for word in words {
        match wanted.split_at_checked(word.len()) {
            Some((start, "")) => return start.eq_ignore_ascii_case(word),
            Some((start, rest)) if start.eq_ignore_ascii_case(word) => wanted = rest,
            _ => break,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_named_by_whole_words() {
        for (pattern, model, expected) in [
            ("h100", "NVIDIA H100 80GB HBM3", true),
            ("a100-80gb", "NVIDIA A100-SXM4-80GB", true),
            ("a100_40gb", "NVIDIA A100-SXM4-80GB", false),
            ("a10", "NVIDIA A100-SXM4-80GB", false),
            ("l40", "NVIDIA L40S", false),
            ("h200", "NVIDIA GH200 480GB", false),
            ("rtx4090", "NVIDIA GeForce RTX 4090", true),
            ("1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", true),
            ("é", "", false),
        ] {
            assert_eq!(names_model(pattern, model), expected, "{pattern} and {model}");
        }
    }

    #[test]
    fn a_share_holds_the_memory_on_every_device_that_is_large_enough() {
        let gpus = [16, 48, 80].map(|gib| Gpu { mem: Size(gib << 30), ..Gpu::default() });
        let filter = GpuFilter { mem: Size(20 << 30), ..GpuFilter::default() };
        let share = filter.share_among(gpus.iter());
        assert_eq!(share, Gpus(417));
        assert_eq!(gpus.each_ref().map(|gpu| filter.admits(gpu, share)), [false, true, true]);
    }
}
