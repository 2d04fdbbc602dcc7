//! Learning curves as SVG.

use std::ops::Range;
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_data::save::{FileFormat, write_atomically};
use bitgrad_ir::Printable;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::{History, VALIDATION};

const PANEL: (u32, u32) = (720, 320);
/// A longer legend would hide the curves.
const MAX_LEGEND: usize = 8;

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

impl History {
    /// A plot with a panel for each metric. Its validation curve shares that panel, as do all the
    /// flip ratios. Values that are not finite are left out.
    ///
    /// # Errors
    /// If there is no metric to plot.
    pub fn to_svg(&self) -> Result<String> {
        let mut panels: Vec<(&str, Vec<&str>)> = Vec::new();
        for name in self.names() {
            let title = name.strip_prefix(VALIDATION).unwrap_or(name);
            let title = title.split_once('/').map_or(title, |(family, _)| family);
            match panels.iter_mut().find(|panel| panel.0 == title) {
                Some((_, names)) => names.push(name),
                None => panels.push((title, vec![name])),
            }
        }
        if panels.is_empty() {
            return Err(Error::new(ErrorKind::Usage, "no epoch has reported a metric to plot"));
        }
        let mut svg = String::new();
        self.draw(&mut svg, &panels).map_err(|error| Error::new(ErrorKind::Io, error))?;
        Ok(svg)
    }

    /// Writes [`to_svg`](Self::to_svg) to a file, atomically.
    ///
    /// # Errors
    /// If there is no metric to plot, or the file cannot be written.
    pub fn save_svg(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, FileFormat::Svg, self.to_svg()?.as_bytes())
    }

    fn draw(&self, svg: &mut String, panels: &[(&str, Vec<&str>)]) -> Drawn {
        let size = (PANEL.0, PANEL.1 * panels.len() as u32);
        let page = SVGBackend::with_string(svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, (title, names)) in page.split_evenly((panels.len(), 1)).iter().zip(panels) {
            self.draw_panel(area, title, names)?;
        }
        page.present()
    }

    fn draw_panel(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
        title: &str,
        names: &[&str],
    ) -> Drawn {
        let curves: Vec<_> = names.iter().map(|name| self.curve(name)).collect();
        let mut chart = ChartBuilder::on(area)
            .caption(Printable(title).to_string(), ("sans-serif", 20))
            .margin(16)
            .x_label_area_size(36)
            .y_label_area_size(64)
            .build_cartesian_2d(1..self.len().max(2), span(curves.iter().flatten().map(|p| p.1)))?;
        chart.configure_mesh().x_desc("epoch").light_line_style(TRANSPARENT).draw()?;
        for (index, (name, curve)) in names.iter().zip(curves).enumerate() {
            let style = Palette99::pick(index).filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(curve, style).point_size(2))?
                .label(Printable(name).to_string())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if names.len() <= MAX_LEGEND {
            chart.configure_series_labels().background_style(WHITE.mix(0.8)).draw()?;
        }
        Ok(())
    }

    fn curve(&self, name: &str) -> Vec<(usize, f64)> {
        let points =
            (1..).zip(&self.epochs).filter_map(|(x, metrics)| Some((x, metrics.get(name)?)));
        points.filter(|(_, y)| y.is_finite()).map(|(x, y)| (x, y.into())).collect()
    }
}

/// An axis with a little room around the values. It is never empty, though they may all be equal.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let low = values.clone().reduce(f64::min).unwrap_or(0.0);
    let high = values.reduce(f64::max).unwrap_or(0.0);
    let room = if high > low { high - low } else { high.abs().max(1.0) } / 20.0;
    low - room..high + room
}
