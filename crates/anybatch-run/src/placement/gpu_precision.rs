//! Which half precision suits a run's GPUs.

use anybatch_recipe::Precision;

/// Ultralytics turns mixed precision off on these, for NaN losses and an mAP of zero. The T500 has the T550's chip.
const UNRELIABLE_IN_FP16: [&str; 11] =
    ["1630", "1650", "1660", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "K40M"];
/// Ampere.
const FIRST_WITH_BF16: (u32, u32) = (8, 0);

/// A GPU as it is known before PyTorch loads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuModel {
    pub name: String,
    /// Major and minor.
    pub compute_capability: Option<(u32, u32)>,
}

fn is_unreliable_in_fp16(name: &str) -> bool {
    let mut words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    words.any(|word| UNRELIABLE_IN_FP16.iter().any(|model| word.eq_ignore_ascii_case(model)))
}

pub(crate) fn unreliable_in_fp16(gpus: &[GpuModel]) -> Option<&GpuModel> {
    gpus.iter().find(|gpu| is_unreliable_in_fp16(&gpu.name))
}

fn without_bf16(gpus: &[GpuModel]) -> Option<&GpuModel> {
    gpus.iter().find(|gpu| gpu.compute_capability.is_some_and(|own| own < FIRST_WITH_BF16))
}

/// The one to advise, if any suits all of `gpus`. bf16 comes first, since it needs no loss scaling.
pub(crate) fn half_precision(gpus: &[GpuModel]) -> Option<Precision> {
    match (without_bf16(gpus), unreliable_in_fp16(gpus)) {
        (None, _) => Some(Precision::Bf16),
        (Some(_), None) => Some(Precision::Fp16),
        (Some(_), Some(_)) => None,
    }
}

/// `opened` is PyTorch's name for this worker's device, which is right even where NVML's list is not.
pub(crate) fn warning(precision: Precision, opened: &str, gpus: &[GpuModel]) -> Option<String> {
    match precision {
        Precision::Fp16 if is_unreliable_in_fp16(opened) => Some(format!(
            "fp16 can give NaN losses or an mAP of zero on the {opened}; if it does, start a run with --precision fp32"
        )),
        Precision::Bf16 => without_bf16(gpus).map(|GpuModel { name, .. }| {
            let instead = if unreliable_in_fp16(gpus).is_some() { "fp32" } else { "fp16" };
            format!(
                "the {name} has no bf16, which needs compute capability 8.0, so PyTorch emulates it slowly, without \
                 cuDNN; use --precision {instead}"
            )
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(name: &str, major: u32) -> GpuModel {
        GpuModel { name: name.into(), compute_capability: Some((major, 5)) }
    }

    #[test]
    fn a_model_is_a_whole_word_of_the_name() {
        for name in ["NVIDIA GeForce GTX 1660 Ti", "NVIDIA T400 4GB", "Quadro T2000 with Max-Q Design", "Tesla K40m"] {
            assert!(is_unreliable_in_fp16(name), "{name}");
        }
        for name in ["Tesla T4", "NVIDIA RTX 2000 Ada Generation", "NVIDIA RTX A1000", "Jetson T4000", "cpu"] {
            assert!(!is_unreliable_in_fp16(name), "{name}");
        }
    }

    #[test]
    fn advice_suits_every_gpu() {
        let [new, old, unreliable] = [gpu("RTX 3060", 8), gpu("Tesla T4", 7), gpu("GTX 1650", 7)];
        assert_eq!(half_precision(&[]), Some(Precision::Bf16));
        assert_eq!(half_precision(&[new.clone(), new.clone()]), Some(Precision::Bf16));
        assert_eq!(half_precision(&[new.clone(), old]), Some(Precision::Fp16));
        assert_eq!(half_precision(&[new, unreliable]), None);
    }

    #[test]
    fn a_precision_that_does_not_suit_is_named_with_one_that_does() {
        let warned = |precision, name, major| warning(precision, name, &[gpu(name, major)]).unwrap_or_default();
        assert!(warned(Precision::Bf16, "Tesla T4", 7).ends_with("--precision fp16"));
        assert!(warned(Precision::Bf16, "GTX 1650", 7).ends_with("--precision fp32"));
        assert!(warned(Precision::Fp16, "GTX 1650", 7).contains("NaN"));
        assert_eq!(warned(Precision::Fp16, "Tesla T4", 7) + &warned(Precision::Bf16, "RTX 3060", 8), "");
    }
}
