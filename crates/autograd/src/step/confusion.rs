//! Counts of labels against predictions, and the scores that follow from them.

/// How often each class was taken for each other, over one step or many.
///
/// A score is `None` where it would divide by 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfusionMatrix {
    classes: usize,
    /// A row for each label.
    counts: Vec<u64>,
    /// Whether class 1 alone is of interest.
    is_binary: bool,
}

impl ConfusionMatrix {
    /// The number of classes.
    pub fn classes(&self) -> usize {
        self.classes
    }

    /// For each label, how often each class was predicted.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[u64]> {
        self.counts.chunks_exact(self.classes)
    }

    /// The share of all predictions that were right.
    pub fn accuracy(&self) -> Option<f32> {
        let right = self.rows().enumerate().map(|(class, row)| row[class] as f64).sum();
        ratio(right, self.counts.iter().map(|&count| count as f64).sum()).map(|share| share as f32)
    }

    /// Each class's intersection over union, or Jaccard index.
    pub fn iou(&self) -> Vec<Option<f32>> {
        self.of_each_class(Totals::iou)
    }

    /// The share of each class's predictions that were right.
    pub fn precision(&self) -> Vec<Option<f32>> {
        self.of_each_class(Totals::precision)
    }

    /// The share of each class's labels that were found.
    pub fn recall(&self) -> Vec<Option<f32>> {
        self.of_each_class(Totals::recall)
    }

    /// `None` unless the counts fill a square of at least two classes.
    pub(crate) fn new(counts: Vec<u64>, is_binary: bool) -> Option<Self> {
        let classes = counts.len().isqrt();
        let is_square = classes > 1 && classes * classes == counts.len();
        is_square.then_some(Self { classes, counts, is_binary })
    }

    pub(crate) fn parts(&self) -> (&[u64], bool) {
        (&self.counts, self.is_binary)
    }

    /// Adds another's counts. If that has more classes, this one gains them.
    pub(crate) fn merge(&mut self, other: &Self) {
        if other.classes > self.classes {
            let smaller = std::mem::replace(self, other.clone());
            return self.merge(&smaller);
        }
        for (own, theirs) in self.counts.chunks_exact_mut(self.classes).zip(other.rows()) {
            own.iter_mut().zip(theirs).for_each(|(own, &more)| *own = own.saturating_add(more));
        }
    }

    /// The scores that are reported as metrics, unless nothing was counted.
    ///
    /// They are scikit-learn's: means over the classes that were labelled or predicted, in which a
    /// missing score counts as 0; or those of class 1.
    pub(crate) fn scores(&self) -> Option<[(&'static str, f64); 4]> {
        let accuracy = self.accuracy()?.into();
        let mut totals = self.totals();
        match self.is_binary {
            true => drop(totals.remove(0)),
            false => totals.retain(|class| class.iou().is_some()),
        }
        let mean = |score: fn(&Totals) -> Option<f64>| {
            totals.iter().map(|class| score(class).unwrap_or(0.0)).sum::<f64>()
                / totals.len() as f64
        };
        Some([
            ("accuracy", accuracy),
            ("iou", mean(Totals::iou)),
            ("precision", mean(Totals::precision)),
            ("recall", mean(Totals::recall)),
        ])
    }

    fn of_each_class(&self, score: fn(&Totals) -> Option<f64>) -> Vec<Option<f32>> {
        self.totals().iter().map(|class| Some(score(class)? as f32)).collect()
    }

    fn totals(&self) -> Vec<Totals> {
        let mut totals = vec![Totals::default(); self.classes];
        for (label, row) in self.rows().enumerate() {
            totals[label].right = row[label] as f64;
            for (prediction, &count) in row.iter().enumerate() {
                totals[label].labelled += count as f64;
                totals[prediction].predicted += count as f64;
            }
        }
        totals
    }
}

/// Of one class.
#[derive(Clone, Default)]
struct Totals {
    right: f64,
    labelled: f64,
    predicted: f64,
}

impl Totals {
    fn iou(&self) -> Option<f64> {
        ratio(self.right, self.labelled + self.predicted - self.right)
    }

    fn precision(&self) -> Option<f64> {
        ratio(self.right, self.predicted)
    }

    fn recall(&self) -> Option<f64> {
        ratio(self.right, self.labelled)
    }
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
