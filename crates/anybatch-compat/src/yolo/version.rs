//! The version of Ultralytics that wrote the `cfg=` file. An `args.yaml` does not say, but has all its version's keys.

use crate::translator::Translator;

/// A file with none of these is from a late 8.4, or was written by hand.
const OLDER_KEYS: &str = "keras save_dir image_weights fl_gamma min_memory v5loader label_smoothing save_hybrid \
                          crop_fraction hide_labels hide_conf line_thickness boxes";

fn predates(t: &Translator<'_>, key: &str) -> bool {
    !t.is_in_file(key) && OLDER_KEYS.split_whitespace().any(|older| t.is_in_file(older))
}

/// Whether `name` is from a file of 8.0 to 8.3.
pub(super) fn is_before_8_4(t: &Translator<'_>, name: &str) -> bool {
    t.is_in_file(name) && predates(t, "rle")
}

/// Until 8.4.45, a checkpoint was loaded whatever `pretrained` said. `cls_pw` is the last key to be added before that.
pub(super) fn ignored_pretrained(t: &Translator<'_>) -> bool {
    t.is_in_file("pretrained") && predates(t, "cls_pw")
}
