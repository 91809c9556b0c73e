//! Which checks there are, and how each one is run.

use anybatch_core::MIB;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::{Value, json};

/// It does not divide the batch, so the last micro-batch is smaller than the others.
const MICRO_BATCH: usize = 3;
/// A budget for `page` allows one part in this many of the plain step's memory, and what the planner keeps free.
const PAGE_SHARE: u64 = 4;
const PLANNER_MARGIN: u64 = 56 * MIB;
/// Host memory takes one part in this many of the plain step's memory, and the rest must go on to the file.
const HOST_SHARE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Precision {
    Fp64,
    Fp32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Strategy {
    // Plain PyTorch, which the others are compared with.
    #[value(skip)]
    Plain,
    Whole,
    Rebuild,
    Recompute,
    Offload,
    OffloadFile,
    Page,
    Split,
}

/// As flags and JSON spell it.
pub(super) fn name_of(value: impl Serialize) -> String {
    json!(value).as_str().expect("it is a unit variant").to_owned()
}

impl Strategy {
    /// What `Step` calls it.
    pub(super) fn forced(self) -> String {
        name_of(if self == Self::OffloadFile { Self::Offload } else { self })
    }

    pub(super) fn micro_batch(self, batch: usize) -> usize {
        if matches!(self, Self::Page | Self::Split) { MICRO_BATCH } else { batch }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Size {
    pub(super) batch: usize,
    /// Of an image, in pixels.
    pub(super) side: usize,
    /// The network's channels.
    pub(super) width: usize,
    pub(super) steps: usize,
}

impl Size {
    /// Large enough that a saving stands out from an allocator's rounding, and in fp64 takes about 2 GiB of a GPU.
    /// There the step whose peak is read starts with an empty cache, so later ones are timed.
    pub(super) fn on(is_gpu: bool) -> Self {
        if is_gpu {
            Self { batch: 16, side: 224, width: 8, steps: 5 }
        } else {
            Self { batch: 16, side: 96, width: 8, steps: 2 }
        }
    }
}

/// What a check has in common with the plain step that it is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Case {
    pub(super) precision: Precision,
    pub(super) channels_last: bool,
    pub(super) frozen_norm: bool,
    #[serde(flatten)]
    pub(super) size: Size,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Check {
    pub(super) case: Case,
    pub(super) strategy: Strategy,
}

impl Check {
    pub(super) fn name(&self) -> String {
        let Case { precision, channels_last, frozen_norm, .. } = self.case;
        let layout = if channels_last { " channels-last" } else { "" };
        let norm = if frozen_norm { " frozen-bn" } else { "" };
        format!("{}{layout} {}{norm}", name_of(precision), name_of(self.strategy))
    }

    /// `plain_bytes` is what the plain step of the same case took.
    pub(super) fn request(&self, plain_bytes: u64) -> Value {
        let micro_batch = self.strategy.micro_batch(self.case.size.batch);
        let mut options = json!({ "strategy": self.strategy.forced(), "micro_batch": micro_batch });
        match self.strategy {
            Strategy::Plain => options = Value::Null,
            Strategy::Page => options["room"] = (plain_bytes / PAGE_SHARE + PLANNER_MARGIN).into(),
            Strategy::OffloadFile => options["host_memory"] = (plain_bytes / HOST_SHARE).into(),
            _ => {}
        }
        json!({ "method": "check", "case": self.case, "options": options })
    }
}

/// Each plain step comes before the checks that are compared with it.
pub(super) fn list(is_gpu: bool, precisions: &[Precision], strategies: &[Strategy]) -> Vec<Check> {
    let mut checks = Vec::new();
    for &precision in precisions {
        let has_channels_last = is_gpu && precision != Precision::Fp64;
        for channels_last in [false, true].into_iter().filter(|&last| has_channels_last || !last) {
            for frozen_norm in [false, true] {
                let case = Case { precision, channels_last, frozen_norm, size: Size::on(is_gpu) };
                // `split` is refused with live BatchNorm, and on a CPU `offload` always goes to a file.
                let applies = |&strategy: &Strategy| {
                    (strategy == Strategy::Split) == frozen_norm && (is_gpu || strategy != Strategy::OffloadFile)
                };
                let own: Vec<_> = strategies.iter().copied().filter(applies).collect();
                let plain = (!own.is_empty()).then_some(Strategy::Plain);
                checks.extend(plain.into_iter().chain(own).map(|strategy| Check { case, strategy }));
            }
        }
    }
    checks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(is_gpu: bool, precisions: &[Precision], strategies: &[Strategy]) -> String {
        list(is_gpu, precisions, strategies).iter().map(Check::name).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn each_check_follows_its_own_plain_step() {
        assert_eq!(
            names(false, &[Precision::Bf16], Strategy::value_variants()),
            "bf16 plain, bf16 whole, bf16 rebuild, bf16 recompute, bf16 offload, bf16 page, bf16 plain frozen-bn, \
             bf16 split frozen-bn"
        );
    }

    #[test]
    fn only_a_gpu_has_channels_last_and_host_memory_to_overflow() {
        let (precisions, strategies) = ([Precision::Fp64, Precision::Fp16], [Strategy::OffloadFile]);
        assert_eq!(names(false, &precisions, &strategies), "");
        assert_eq!(
            names(true, &precisions, &strategies),
            "fp64 plain, fp64 offload-file, fp16 plain, fp16 offload-file, fp16 channels-last plain, \
             fp16 channels-last offload-file"
        );
        let options = &list(true, &precisions, &strategies)[1].request(400)["options"];
        assert_eq!(*options, json!({ "strategy": "offload", "micro_batch": 16, "host_memory": 100 }));
    }
}
