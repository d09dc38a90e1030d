//! `--gpu-bind` and `--cpu-bind`.

use anyhow::Result;
use xce_cli::format::joined;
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

/// Parses a list that has a value for each task, where `VALUE*N` stands for N of them.
fn list_for_tasks<T: Clone>(
    list: &str,
    kind: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>, Invalid> {
    let mut all = Vec::new();
    for item in list.split(',') {
        let (text, times) = item.split_once('*').unwrap_or((item, "1"));
        let value = parse(text).ok_or_else(|| invalid!("{text:?} names no {kind}"))?;
        all.extend(std::iter::repeat_n(value, values::count(times)?.min(MOST_REPEATS) as usize));
    }
    Ok(all)
}

fn masks(list: &str, mask: impl Fn(&str) -> Option<u64>) -> Result<GpuBinding, Invalid> {
    list_for_tasks(list, "GPU", |text| mask(text).filter(|&mask| mask != 0)).map(GpuBinding::Masks)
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

/// Which of its job's CPUs each task may run on.
#[derive(Debug, Default, PartialEq)]
pub enum CpuBinding {
    #[default]
    None,
    /// The worker chooses CPUs for each task.
    Own,
    /// The ids of the CPUs for each of a node's tasks. The list repeats.
    Listed(Vec<Vec<u32>>),
}

fn cpu_in_map(text: &str) -> Option<Vec<u32>> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    Some(vec![u32::from_str_radix(digits, radix).ok()?])
}

/// A mask can have more bits than any integer.
fn cpus_in_mask(text: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for (position, digit) in (0..).zip(text.trim_start_matches("0x").chars().rev()) {
        let bits = digit.to_digit(16)?;
        cpus.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| position * 4 + bit));
    }
    Some(cpus).filter(|cpus| !cpus.is_empty())
}

impl CpuBinding {
    pub fn of(flags: &Flags) -> Result<Self> {
        Ok(flags.read("cpu-bind", Self::parse)?.unwrap_or_default())
    }

    fn parse(text: &str) -> Result<Self, Invalid> {
        let text = text.to_ascii_lowercase();
        let words =
            text.split(',').filter(|word| !["", "q", "quiet", "v", "verbose"].contains(word));
        let text = joined(words, ",");
        match text.split_once([':', '=']).unwrap_or((&text, "")) {
            ("" | "no" | "none", "") => Ok(Self::None),
            ("core" | "cores" | "thread" | "threads" | "rank", "") => Ok(Self::Own),
            ("map_cpu", list) => list_for_tasks(list, "CPU", cpu_in_map).map(Self::Listed),
            ("mask_cpu", list) => list_for_tasks(list, "CPU", cpus_in_mask).map(Self::Listed),
            (other, _) => Err(invalid!("{other} is not supported by XCE")),
        }
    }

    /// The CPUs of one of a node's tasks, unless the worker is to choose them.
    pub fn choose(&self, task: usize) -> Vec<u32> {
        match self {
            Self::Listed(all) => all[task % all.len()].clone(),
            Self::None | Self::Own => Vec::new(),
        }
    }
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

    #[test]
    fn cpus_are_read_from_maps_and_masks() {
        let listed = |text, task| CpuBinding::parse(text).unwrap().choose(task);
        assert_eq!(
            [1, 2, 3].map(|task| listed("verbose,map_cpu:9*2,0x10", task)),
            [[9], [16], [9]]
        );
        assert_eq!(listed("mask_cpu:0x1,C0000000000000000000000000000000A,v", 1), [1, 3, 130, 131]);
        for text in ["map_cpu:", "mask_cpu:0", "mask_cpu:g", "map_cpu:1*0", "sockets"] {
            assert!(CpuBinding::parse(text).is_err(), "{text}");
        }
    }
}
