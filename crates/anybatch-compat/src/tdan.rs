//! TDAN's `train.py`, with what its `solver.py` fixes.

use std::path::Path;

use anybatch_core::Result;

use crate::NoteKind::{Differs, Translated};
use crate::flags::Takes::{One, Switch};
use crate::flags::{self, Flag};
use crate::own::Own;
use crate::translator::Translator;

const FLAGS: &[Flag] = &[
    (&["--model", "-m"], One),
    (&["--scale", "-s"], One),
    (&["--train-set"], One),
    (&["--test-set"], One),
    (&["--batch-size", "-b"], One),
    (&["--learning-rate", "-l"], One),
    (&["--num-epochs", "-n"], One),
    (&["--fine-tune", "-f"], Switch),
    (&["--verbose", "-v"], Switch),
    (&["--gpu", "-g"], One),
    (&["--checkpoint", "-cp"], One),
];

const EPOCHS_TO_HALVE: u32 = 200;
/// By then the learning rate is 2^-64 of the first.
const MOST_HALVINGS: u32 = 64;

pub(crate) fn translate<'a>(words: &[String], own: &'a Own) -> Result<Translator<'a>> {
    let mut t = Translator::new(flags::read_all(words, FLAGS)?, own);
    t.only("--model", "TDAN", "anybatch has only the TDAN network");
    t.only("--scale", "4", "the network upscales by 4");
    t.set("model", "tdan", "--model");
    let data = t.text("--train-set").unwrap_or("data/VSR_data/train".into());
    t.set_data(data, "--train-set");
    if let Some(clips) = t.text("--test-set") {
        let text = format!(
            "training evaluates on the dataset's val split, or on a held-out 10% of the clips; after training, score \
             these clips with `anybatch eval RUN {clips}`"
        );
        t.note(Differs, "--test-set", text);
    }

    let batch = t.positive("--batch-size", 64);
    let gpus = t.counts("--gpu").unwrap_or_default();
    t.set_batch(batch, "--batch-size", gpus.len() as u32, "--gpu");
    t.copy("--learning-rate", 1e-4, "lr");
    let epochs = t.count("--num-epochs", 600);
    t.set("epochs", epochs, "--num-epochs");
    let epochs = t.length("epochs", epochs);

    let checkpoint = t.text("--checkpoint");
    let folder = Path::new(checkpoint.as_deref().unwrap_or("/checkpoint")).join("TDAN/4x");
    if t.switch("--fine-tune", false) {
        t.set("weights", folder.join("model.pt").display().to_string(), "--fine-tune");
        t.set("weight_decay", 0, "--fine-tune");
        t.set("lr_schedule", "constant", "--fine-tune");
        let text = "as in TDAN, the learning rate is constant and there is no weight decay; the run gets a new folder";
        t.note(Translated, "--fine-tune", text);
    } else {
        let halvings = (1..=MOST_HALVINGS).map(|count| count * EPOCHS_TO_HALVE).filter(|&at| at < epochs);
        t.set("weights", "none", "--fine-tune");
        t.set_milestones(&halvings.collect::<Vec<_>>(), "ep", 0.5, "--num-epochs");
        if checkpoint.is_some() {
            t.out(&folder, "--checkpoint");
        }
    }
    t.flag("eval_every", ["10ep"], "--test-set");
    if !gpus.is_empty() {
        t.flag("devices", gpus, "--gpu");
    }
    t.unneeded("--verbose", "progress is always shown");
    Ok(t)
}
