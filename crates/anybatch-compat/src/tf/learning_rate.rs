//! An optimizer's `learning_rate`.

use crate::NoteKind::{Differs, Translated};
use crate::translator::{Translator, amount};
use crate::value;

/// The default of every kind's first learning rate.
const LR: f64 = 0.002;
const MOST_DECAYS: usize = 100;

/// `steps` is the run's length.
pub(super) fn translate(t: &mut Translator<'_>, block: &str, steps: u32) {
    type Reader = fn(&mut Translator<'_>, &str, u32);
    let kinds: [(&str, Reader); 4] =
        [("constant", constant), ("manual_step", manual), ("cosine_decay", cosine), ("exponential_decay", staircase)];
    let kinds = kinds.map(|(kind, read)| (format!("{block}.{kind}_learning_rate"), read));
    let given: Vec<_> = kinds.iter().filter(|(kind, _)| t.has(kind)).collect();
    let [(kind, read)] = given[..] else {
        return t.refuse(
            block,
            "it must contain one constant, manual_step, cosine_decay or exponential_decay learning rate",
        );
    };
    t.accept(kind);
    t.set("warmup", "0step", &format!("{kind}.warmup"));
    let steps = t.length("steps", steps);
    read(t, kind, steps);
}

fn constant(t: &mut Translator<'_>, kind: &str, _: u32) {
    t.copy(&format!("{kind}.learning_rate"), LR, "lr");
    t.set("lr_schedule", "constant", kind);
}

fn warm_up(t: &mut Translator<'_>, steps: u32, from: f64, to: f64, source: &str) {
    t.set("warmup", format!("{steps}step"), source);
    t.set("warmup_lr_factor", amount(if from == 0.0 { 0.0 } else { from / to }), source);
}

fn manual(t: &mut Translator<'_>, kind: &str, steps: u32) {
    let schedule = format!("{kind}.schedule");
    let starts = t.counts(&format!("{schedule}.step")).unwrap_or_default();
    let learning_rates = t.numbers(&format!("{schedule}.learning_rate")).unwrap_or_default();
    if starts.len() != learning_rates.len() || !starts.is_sorted_by(|a, b| a < b) {
        t.refuse(
            &schedule,
            "each entry must have a learning_rate, and a step that is larger than the previous entry's",
        );
    }
    let mut changes = starts.into_iter().zip(learning_rates).peekable();
    let mut source = format!("{kind}.initial_learning_rate");
    let mut lr = t.number(&source, LR);
    let warms_up = t.switch(&format!("{kind}.warmup"), false);
    // Older configs repeat the first learning rate at step 0.
    if let Some((start, full)) = changes.next_if(|&(start, _)| warms_up || start == 0) {
        if warms_up {
            warm_up(t, start, lr, full, &format!("{kind}.warmup"));
        }
        (lr, source) = (full, format!("{schedule}.learning_rate"));
    }
    t.set("lr", amount(lr), &source);

    let (mut milestones, mut gamma) = (Vec::new(), None);
    for (start, next) in changes {
        if start >= steps {
            t.note(Translated, &format!("{schedule}.step"), "milestones after the last step are dropped");
        } else if !value::are_close(next, lr) {
            if !value::are_close(*gamma.get_or_insert(next / lr), next / lr) {
                let why = "the learning rate must fall by the same factor at every milestone; make the factors equal";
                t.refuse(&schedule, why);
            }
            milestones.push(start);
            lr = next;
        }
    }
    // Rates that were stored as float32 give a factor with noise in its eighth digit.
    let gamma = gamma.map_or(1.0, |gamma| format!("{gamma:.5e}").parse().unwrap_or(gamma));
    t.set_milestones(&milestones, "step", gamma, &format!("{schedule}.learning_rate"));
}

fn cosine(t: &mut Translator<'_>, kind: &str, _: u32) {
    let field = |name: &str| format!("{kind}.{name}");
    let lr = t.copy(&field("learning_rate_base"), LR, "lr");
    let period = t.positive(&field("total_steps"), 4_000_000);
    t.set("lr_schedule", "cosine", &field("total_steps"));
    t.set("lr_period", format!("{period}step"), &field("total_steps"));
    let warmup = t.count(&field("warmup_steps"), 10_000);
    let first = t.number(&field("warmup_learning_rate"), 0.0002);
    if warmup > 0 {
        warm_up(t, warmup, first, lr, &field("warmup_learning_rate"));
        t.note(Differs, &field("warmup_steps"), "the cosine decay begins at the first step, not after the warm-up");
    }
    t.only(&field("hold_base_rate_steps"), "0", "the cosine decay begins at the first step");
}

fn staircase(t: &mut Translator<'_>, kind: &str, steps: u32) {
    let field = |name: &str| format!("{kind}.{name}");
    t.copy(&field("initial_learning_rate"), LR, "lr");
    t.only(&field("staircase"), "true", "anybatch supports only staircase decay of the learning rate");
    t.only(&field("min_learning_rate"), "0", "staircase decay has no minimum learning rate");
    t.only(&field("burnin_steps"), "0", "anybatch's warm-up is linear, and `-- --warmup` sets it");
    t.unneeded(&field("burnin_learning_rate"), "there is no burn-in");
    let period = t.positive(&field("decay_steps"), 4_000_000);
    let gamma = t.number(&field("decay_factor"), 0.95);
    let milestones: Vec<_> = (period..steps).step_by(period as usize).take(MOST_DECAYS + 1).collect();
    if milestones.len() > MOST_DECAYS {
        let why = format!(
            "a run may have at most {MOST_DECAYS} decays; raise this setting, or shorten the run with `-- --steps N`"
        );
        return t.refuse(&field("decay_steps"), why);
    }
    t.set_milestones(&milestones, "step", gamma, &field("decay_factor"));
}
