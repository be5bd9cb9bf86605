//! An engine with every kind of reader attached.

use std::{path::Path, sync::Arc};

use futures_util::FutureExt;
use whydns_core::{counts::Totals, engine::Engine, history::History, testing::rig, time::Time};

use super::assert_plain;
use crate::{
    api::{
        backlog::Backlog,
        filter::{Filter, Selection},
        stream::Record,
        subscriber::{Destination, Subscriber},
    },
    daemon::{hub::Hub, metrics::Scrape},
    render::{paint::Paint, pcapng::Pcapng, trace::Printer},
};

pub struct FuzzedNode {
    pub engine: Engine,
    pub hub: Hub,
    backlog: Arc<Backlog>,
}

impl FuzzedNode {
    /// Makes a node whose trace has this `selection`, or returns `None` if that is refused.
    pub fn new(selection: Selection) -> Option<Self> {
        let filter = Filter::new(selection).ok()?;
        let mut engine = Engine::new(rig::facts());
        let mut hub = Hub::default();
        hub.metrics = Some(Totals::default());
        hub.history = Some(History::new(Time(0), &engine.facts));
        let backlog = Arc::new(Backlog::new(16 << 20, 0));
        let subscriber = Subscriber::new(filter, true, Destination::Local(backlog.clone()));
        hub.subscribe(subscriber, Vec::new(), &mut engine);
        Some(Self { engine, hub, backlog })
    }

    /// Stops the node, checks everything that it puts out, and returns its trace.
    pub fn finish(mut self) -> Vec<u8> {
        let now = self.engine.now();
        self.hub.tidy(now, &mut self.engine);
        self.engine.stop(now, &mut self.hub);
        self.hub.finish().unwrap();
        let lines = self.backlog.read(0).now_or_never().flatten().unwrap();
        assert_plain(&lines);
        let mut printer = Printer::new(Paint::PLAIN);
        let mut text = Vec::new();
        let mut pcapng = Pcapng::create(Path::new("/dev/null")).unwrap();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            let record = serde_json::from_slice(line).unwrap();
            let before = text.len();
            printer.write(&mut text, &record).unwrap();
            if let Record::Query(query) = &record {
                pcapng.add(query).unwrap();
                // A query takes one line, and the first query also brings the header.
                assert!(text[before..].iter().filter(|&&byte| byte == b'\n').count() <= 2);
            }
        }
        pcapng.finish().unwrap();
        assert_plain(&text);
        let scrape = Scrape::new(self.hub.metrics.unwrap(), &self.engine, Vec::new());
        assert_plain(scrape.encode().as_bytes());
        lines.into()
    }
}
