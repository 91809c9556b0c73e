//! An optimizer's `learning_rate`.

use crate::NoteKind::{Differs, Translated};
use crate::translator::{Translator, amount};
use crate::value;

/// The default of every kind's first rate.
const RATE: f64 = 0.002;
const MOST_STAIRS: usize = 100;

/// `steps` is the run's length.
pub(super) fn translate(t: &mut Translator<'_>, block: &str, steps: u32) {
    type Reader = fn(&mut Translator<'_>, &str, u32);
    let kinds: [(&str, Reader); 4] =
        [("constant", constant), ("manual_step", manual), ("cosine_decay", cosine), ("exponential_decay", stairs)];
    let kinds = kinds.map(|(kind, read)| (format!("{block}.{kind}_learning_rate"), read));
    let given: Vec<_> = kinds.iter().filter(|(kind, _)| t.has(kind)).collect();
    let [(kind, read)] = given[..] else {
        return t.refuse(block, "it must hold one constant, manual_step, cosine_decay or exponential_decay rate");
    };
    t.accept(kind);
    t.set("warmup", "0step", &format!("{kind}.warmup"));
    let steps = t.length("steps", steps);
    read(t, kind, steps);
}

fn constant(t: &mut Translator<'_>, kind: &str, _: u32) {
    t.copy(&format!("{kind}.learning_rate"), RATE, "lr");
    t.set("lr_schedule", "constant", kind);
}

fn warm_up(t: &mut Translator<'_>, steps: u32, from: f64, to: f64, source: &str) {
    t.set("warmup", format!("{steps}step"), source);
    t.set("warmup_lr_factor", amount(if from == 0.0 { 0.0 } else { from / to }), source);
}

fn manual(t: &mut Translator<'_>, kind: &str, steps: u32) {
    let schedule = format!("{kind}.schedule");
    let starts = t.counts(&format!("{schedule}.step")).unwrap_or_default();
    let rates = t.numbers(&format!("{schedule}.learning_rate")).unwrap_or_default();
    if starts.len() != rates.len() || !starts.is_sorted_by(|a, b| a < b) {
        t.refuse(&schedule, "each must have a step, later than the last, and a learning_rate");
    }
    let mut changes = starts.into_iter().zip(rates).peekable();
    let mut source = format!("{kind}.initial_learning_rate");
    let mut rate = t.number(&source, RATE);
    let warms_up = t.switch(&format!("{kind}.warmup"), false);
    // Older configs repeat the first rate at step 0.
    if let Some((start, full)) = changes.next_if(|&(start, _)| warms_up || start == 0) {
        if warms_up {
            warm_up(t, start, rate, full, &format!("{kind}.warmup"));
        }
        (rate, source) = (full, format!("{schedule}.learning_rate"));
    }
    t.set("lr", amount(rate), &source);

    let (mut milestones, mut gamma) = (Vec::new(), None);
    for (start, next) in changes {
        if start >= steps {
            t.note(Translated, &format!("{schedule}.step"), "those after the last step are left out");
        } else if !value::are_close(next, rate) {
            if !value::are_close(*gamma.get_or_insert(next / rate), next / rate) {
                t.refuse(&schedule, "the rate falls by one factor at every milestone; make the factors equal");
            }
            milestones.push(start);
            rate = next;
        }
    }
    // Rates that were stored as float32 give a factor with noise in its eighth digit.
    let gamma = gamma.map_or(1.0, |gamma| format!("{gamma:.5e}").parse().unwrap_or(gamma));
    t.set_milestones(&milestones, "step", gamma, &format!("{schedule}.learning_rate"));
}

fn cosine(t: &mut Translator<'_>, kind: &str, _: u32) {
    let field = |name: &str| format!("{kind}.{name}");
    let rate = t.copy(&field("learning_rate_base"), RATE, "lr");
    let period = t.positive(&field("total_steps"), 4_000_000);
    t.set("lr_schedule", "cosine", &field("total_steps"));
    t.set("lr_period", format!("{period}step"), &field("total_steps"));
    let warmup = t.count(&field("warmup_steps"), 10_000);
    let first = t.number(&field("warmup_learning_rate"), 0.0002);
    if warmup > 0 {
        warm_up(t, warmup, first, rate, &field("warmup_learning_rate"));
        t.note(Differs, &field("warmup_steps"), "the cosine begins at the first step, and not after the warm-up");
    }
    t.only(&field("hold_base_rate_steps"), "0", "the cosine begins at once");
}

fn stairs(t: &mut Translator<'_>, kind: &str, steps: u32) {
    let field = |name: &str| format!("{kind}.{name}");
    t.copy(&field("initial_learning_rate"), RATE, "lr");
    t.only(&field("staircase"), "true", "anybatch's rate decays in stairs");
    t.only(&field("min_learning_rate"), "0", "the stairs have no floor");
    t.only(&field("burnin_steps"), "0", "anybatch's warm-up is a ramp, which `-- --warmup` sets");
    t.unneeded(&field("burnin_learning_rate"), "there is no burn-in");
    let period = t.positive(&field("decay_steps"), 4_000_000);
    let gamma = t.number(&field("decay_factor"), 0.95);
    let milestones: Vec<_> = (period..steps).step_by(period as usize).take(MOST_STAIRS + 1).collect();
    if milestones.len() > MOST_STAIRS {
        let why = format!("a run may have {MOST_STAIRS} stairs; raise it, or shorten the run by `-- --steps N`");
        return t.refuse(&field("decay_steps"), why);
    }
    t.set_milestones(&milestones, "step", gamma, &field("decay_factor"));
}
