//! Which of a weights file's classes each of the data's classes is.

use std::path::Path;

const NAMED_AT_MOST: usize = 6;

/// What the classes may be of a file that names none. A model's family knows its source tool's files.
#[derive(Clone, Debug)]
pub struct Guess {
    pub names: Vec<String>,
    /// Such as `COCO's`.
    pub whose: String,
    /// Whether the tool writes files of the same form for users' own classes.
    pub is_weak: bool,
}

#[derive(Clone, Debug)]
pub struct StoredClasses<'a> {
    pub file: &'a Path,
    /// A file of our own kind that has no names is as a rule for the run's classes.
    pub is_safetensors: bool,
    /// By the shape of the file's class layer, without a background.
    pub count: usize,
    pub names: Option<Vec<String>>,
    /// The likeliest first.
    pub guesses: Vec<Guess>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// The index of each class that the file has too, with its index there.
    pub sources: Vec<(usize, usize)>,
    /// What was assumed, or left out.
    pub note: Option<String>,
}

/// The first few, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    let first = names[..names.len().min(NAMED_AT_MOST)].join(", ");
    if names.len() > NAMED_AT_MOST { format!("{first} and {} more", names.len() - NAMED_AT_MOST) } else { first }
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| letter.is_whitespace() || letter == '_' || letter == '-', "")
}

/// As where a dataset gives only how many classes it has.
fn are_numbers(names: &[String]) -> bool {
    names.iter().enumerate().all(|(index, name)| *name == index.to_string())
}

/// A name that is spelt the same wins over one that differs in case or spacing.
fn by_name(names: &[String], wanted: &[String]) -> Vec<(usize, usize)> {
    let plain_names: Vec<_> = names.iter().map(|name| plain(name)).collect();
    let source = |name: &String| {
        let loose = plain(name);
        names.iter().position(|own| own == name).or_else(|| plain_names.iter().position(|own| *own == loose))
    };
    wanted.iter().enumerate().filter_map(|(ours, name)| Some((ours, source(name)?))).collect()
}

impl StoredClasses<'_> {
    fn guess(&self, wanted: &[String]) -> Option<&Guess> {
        // With as many other classes in the data, the file is more likely for those.
        let is_likely = |names| wanted.len() != self.count || by_name(names, wanted).len() == self.count;
        self.guesses.iter().find(|guess| guess.names.len() == self.count && (!guess.is_weak || is_likely(&guess.names)))
    }

    pub fn pair_with(&self, wanted: &[String]) -> Pairing {
        let in_order: Vec<_> =
            (0..self.count).filter(|_| self.count == wanted.len()).map(|index| (index, index)).collect();
        let mut names = self.names.clone().filter(|names| !names.is_empty() && names.len() == self.count);
        if names.as_deref() == Some(wanted) {
            return Pairing { sources: in_order, note: None };
        }
        let mut subject = format!("the {} classes of {}", self.count, self.file.display());
        if names.is_none()
            && let Some(guess) = self.guess(wanted)
        {
            subject = format!("{subject}, taken to be {}", guess.whose);
            names = Some(guess.names.clone());
        }
        let Some(names) = names.as_ref().filter(|names| !are_numbers(names) && !are_numbers(wanted)) else {
            let is_news = !in_order.is_empty() && (!self.is_safetensors || names.is_some());
            let note = is_news.then(|| format!("there are no class names to match, so {subject} are kept in order"));
            let is_unmatched = in_order.is_empty() && self.count > 0;
            let unmatched =
                || format!("{subject} are not kept: there are no names to match, and the data has {}", wanted.len());
            return Pairing { sources: in_order, note: note.or_else(|| is_unmatched.then(unmatched)) };
        };
        let sources = by_name(names, wanted);
        let kept: Vec<_> = sources.iter().map(|&(ours, _)| wanted[ours].clone()).collect();
        let note = if sources.is_empty() {
            Some(format!("of {subject}, the data has none: {}", some_of(names)))
        } else {
            (sources != in_order).then(|| format!("of {subject}, these are kept by name: {}", some_of(&kept)))
        };
        Pairing { sources, note }
    }
}
