//! `top`: a live view of one node's trace.

pub mod model;
pub mod view;

use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::sync::mpsc::{Receiver, error::TryRecvError};

use self::model::Model;
use super::paint::Paint;
use crate::api::stream::Record;

const REDRAW: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);

/// Takes over the terminal until a key ends it or `records` closes.
pub fn run(mut records: Receiver<Vec<Record>>) -> Result<()> {
    let mut terminal = ratatui::try_init()?;
    let mut show = || {
        let mut model = Model::default();
        let started = Instant::now();
        let mut drawn = None::<Instant>;
        loop {
            let second = started.elapsed().as_secs();
            let idle = match records.try_recv() {
                Ok(batch) => {
                    batch.into_iter().for_each(|record| model.add(record, second));
                    false
                }
                Err(TryRecvError::Empty) => true,
                Err(TryRecvError::Disconnected) => return Ok(()),
            };
            if drawn.is_none_or(|drawn| drawn.elapsed() >= REDRAW) {
                model.expire(second);
                terminal.draw(|frame| {
                    view::draw(frame, &model, Paint::for_stdout(false).is_coloured)
                })?;
                drawn = Some(Instant::now());
            }
            if event::poll(if idle { POLL } else { Duration::ZERO })? {
                match event::read()? {
                    Event::Key(key) if matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) => {
                        return Ok(());
                    }
                    Event::Key(key)
                        if key.code == KeyCode::Char('c')
                            && key.modifiers == KeyModifiers::CONTROL =>
                    {
                        return Ok(());
                    }
                    _ => drawn = None,
                }
            }
        }
    };
    let result = show();
    // ratatui reports a failure to restore the terminal on that same terminal, and panics if it has
    // closed. So its own restoring, which includes dropping `terminal`, is kept from failing aloud.
    if terminal.show_cursor().is_err() {
        std::mem::forget(terminal);
    }
    let restored = ratatui::try_restore();
    result.and(restored.map_err(Into::into))
}
