//! `anybatch compat`, which becomes `anybatch train`.

use std::ffi::OsString;

use anybatch_compat::{Tool, Translation, translate};
use anybatch_core::{Error, Result};
use clap::Args;

#[derive(Args)]
#[command(
    override_usage = "anybatch compat train_ssd|yolo|detectron2|tf|tdan [--print] THEIR_ARGS... [-- OUR_FLAGS...]",
    after_help = "\
Examples:
  anybatch compat train_ssd --dataset-type=voc --data=DIR --batch-size=12 --gpu-devices 0 1 2
  anybatch compat yolo train data=data.yaml model=yolov8n.pt imgsz=[1920,1080] -- --memory 4GiB
  anybatch compat detectron2 mask_rcnn_R_50_FPN_3x.yaml SOLVER.IMS_PER_BATCH 28 -- DATA
  anybatch compat tf --print pipeline.config
  anybatch compat tdan --batch-size 64 --train-set DIR"
)]
pub(crate) struct CompatArgs {
    /// Print the `anybatch train` command, without running it
    #[arg(long)]
    print: bool,
    /// The tool, its own arguments, and after `--` any of `anybatch train`'s
    #[arg(required = true, value_name = "ARGS", trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

pub(crate) struct Translated {
    pub(crate) translation: Translation,
    pub(crate) only_prints: bool,
}

impl Translated {
    pub(crate) fn arguments(&self) -> Vec<OsString> {
        ["train".into()].into_iter().chain(self.translation.arguments.iter().map(OsString::from)).collect()
    }
}

impl CompatArgs {
    pub(crate) fn translate(&self) -> Result<Translated> {
        let mut words = self.words.clone();
        let only_prints = self.print | (words.extract_if(.., |word| word == "--print").count() > 0);
        let (tool, words) = words.split_first().ok_or_else(|| Error::Refused("name a tool".into()))?;
        let mut halves = words.splitn(2, |word| word == "--");
        let [theirs, ours] = [(); 2].map(|()| halves.next().unwrap_or_default());
        Ok(Translated { translation: translate(tool.parse::<Tool>()?, theirs, ours)?, only_prints })
    }
}
