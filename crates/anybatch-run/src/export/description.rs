//! What an ONNX file says of itself, so that it can be used without the run.

use anybatch_dataset::Size;
use anybatch_metrics::DEFAULT_CONF;
use anybatch_recipe::Recipe;
use serde_json::{Value, json};

/// Images are resized to fit in `fit`. `best_conf` is that of the best weights, if the run measured one.
pub(super) fn describe(recipe: &Recipe, fit: Size, best_conf: Option<f64>) -> Value {
    let (input, nms) = (recipe.spec.input, recipe.spec.nms);
    json!({
        "classes": recipe.classes,
        "resize": input.resize,
        "fit": [fit.width, fit.height],
        "pad_value": input.pad_value,
        "conf": best_conf.unwrap_or(DEFAULT_CONF),
        "nms_iou": recipe.eval.filter(|_| nms.enabled).map(|eval| eval.iou),
        "max_det": recipe.eval.map(|eval| eval.max_det),
        "best_class_only": nms.best_class_only,
    })
}
