//! `--gpu-bind` and `--cpu-bind`.

use anyhow::{Result, bail};
use xce_model::{Invalid, invalid};

use crate::flags::Flags;
use crate::values;

/// Which of a step's GPUs on a node each of its tasks there sees.
#[derive(Debug, Clone, PartialEq)]
pub enum GpuBinding {
    None,
    /// The GPUs are divided evenly, in order.
    Closest,
    /// This many tasks share each GPU.
    Single(u32),
    PerTask(u32),
    /// A set of positions for each task, as bits. The list repeats.
    Masks(Vec<u64>),
}

const MOST_REPEATS: u32 = 1024;

fn masks(list: &str, mask: impl Fn(&str) -> Option<u64>) -> Result<GpuBinding, Invalid> {
    let mut masks = Vec::new();
    for item in list.split(',') {
        let (value, times) = item.split_once('*').unwrap_or((item, "1"));
        let mask = mask(value)
            .filter(|&mask| mask != 0)
            .ok_or_else(|| invalid!("{value:?} names no GPU"))?;
        masks.extend(std::iter::repeat_n(mask, values::count(times)?.min(MOST_REPEATS) as usize));
    }
    Ok(GpuBinding::Masks(masks))
}

impl GpuBinding {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let text = text.trim_start_matches("verbose,").trim_start_matches("gpu:");
        match text.split_once(':').unwrap_or((text, "")) {
            ("none", "") => Ok(Self::None),
            ("closest", "") => Ok(Self::Closest),
            ("single", count) => values::count(count).map(Self::Single),
            ("per_task", count) => values::count(count).map(Self::PerTask),
            ("map_gpu", list) => masks(list, |position| 1u64.checked_shl(position.parse().ok()?)),
            ("mask_gpu", list) => {
                masks(list, |mask| u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok())
            }
            _ => Err(invalid!("{text:?} is not supported by XCE")),
        }
    }

    /// The GPUs of one of a node's `tasks`.
    pub fn choose(
        &self,
        gpus: &[String],
        task: usize,
        tasks: usize,
    ) -> Result<Vec<String>, Invalid> {
        let range = match *self {
            _ if gpus.is_empty() => 0..0,
            Self::None => 0..gpus.len(),
            Self::Closest => {
                let first = task * gpus.len() / tasks;
                first..((task + 1) * gpus.len() / tasks).max(first + 1)
            }
            Self::Single(each) => {
                let position = task / each as usize % gpus.len();
                position..position + 1
            }
            Self::PerTask(each) => task * each as usize..(task + 1) * each as usize,
            Self::Masks(ref masks) => {
                let mask = masks[task % masks.len()];
                let positions =
                    (0..u64::BITS as usize).filter(|position| mask >> position & 1 == 1);
                return positions
                    .map(|position| gpus.get(position).cloned().ok_or_else(|| too_few(gpus)))
                    .collect();
            }
        };
        gpus.get(range).map(Vec::from).ok_or_else(|| too_few(gpus))
    }
}

fn too_few(gpus: &[String]) -> Invalid {
    invalid!("--gpu-bind asks for more than the step's {} GPU(s) on a node", gpus.len())
}

/// Whether each task is to have CPUs of its own.
pub fn binds_cpus(flags: &Flags) -> Result<bool> {
    let mut binds = false;
    for word in flags.text("cpu-bind").unwrap_or_default().split(',') {
        match &*word.to_ascii_lowercase() {
            "" | "q" | "quiet" | "v" | "verbose" => {}
            "no" | "none" => binds = false,
            "core" | "cores" | "thread" | "threads" | "rank" => binds = true,
            other => bail!(
                "--cpu-bind={} is not supported by XCE",
                other.split(':').next().unwrap_or(other)
            ),
        }
    }
    Ok(binds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_binding_deals_out_the_steps_gpus() {
        let gpus = ["a", "b", "c", "d"].map(String::from);
        let dealt = |binding: &str, tasks| {
            let binding = GpuBinding::parse(binding).unwrap();
            let each =
                (0..tasks).map(|task| binding.choose(&gpus, task, tasks).map(|it| it.concat()));
            each.collect::<Result<Vec<_>, _>>().map(|it| it.join(" ")).unwrap_or("refused".into())
        };
        assert_eq!(dealt("none", 2), "abcd abcd");
        assert_eq!([dealt("closest", 2), dealt("closest", 8)], ["ab cd", "a a b b c c d d"]);
        assert_eq!(dealt("verbose,single:2", 3), "a a b");
        assert_eq!([dealt("per_task:2", 2), dealt("per_task:2", 3)], ["ab cd", "refused"]);
        assert_eq!([dealt("map_gpu:3*2,0", 4), dealt("map_gpu:4", 2)], ["d d a d", "refused"]);
        assert_eq!(dealt("mask_gpu:0x5,a", 2), "ac bd");
    }
}
