//! The macro that turns the list of causes into code, so that the list stands only once.
//!
//! All that it writes is plain forwarding: an enum with a variant for each line, and for each method
//! a `match` or a sequence of calls with an arm for each line.

macro_rules! causes {
    ($($file:ident::$evidence:ident $(by $rule:ident)?,)*) => {
        use std::time::Duration;

        use serde::{Deserialize, Serialize};
        use strum::{Display, EnumIter, IntoStaticStr};

        use super::{
            casebook::Casebook,
            evidence::{Confidence, Evidence, Impact, Particulars, Severity, Subject, Words},
            filed::FiledCase,
            finding::Update,
            lookups::Lookup,
            published::FindingRecord,
            rule::Scene,
            verdict::Judged,
        };

        $(pub mod $file;)*

        /// The kind of a finding, without its evidence.
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        #[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum Kind {
            $($evidence,)*
        }

        impl Kind {
            pub fn severity(self) -> Severity {
                match self { $(Self::$evidence => $file::$evidence::SEVERITY,)* }
            }

            pub fn reasons(self) -> &'static [&'static str] {
                match self { $(Self::$evidence => $file::$evidence::REASONS,)* }
            }

            pub(super) fn subject(self, record: &FindingRecord) -> Subject {
                match self { $(Self::$evidence => $file::$evidence::subject(record),)* }
            }

            #[cfg(test)]
            fn scenarios(self) -> &'static [crate::testing::scenario::Scenario] {
                match self { $(Self::$evidence => $file::tests::SCENARIOS,)* }
            }
        }

        /// The cause of a finding, with the evidence for it.
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Cause {
            $($evidence($file::$evidence),)*
        }

        $(impl From<$file::$evidence> for Cause {
            fn from(evidence: $file::$evidence) -> Self {
                Self::$evidence(evidence)
            }
        })*

        impl Cause {
            pub fn kind(&self) -> Kind {
                match self { $(Self::$evidence(_) => Kind::$evidence,)* }
            }

            pub fn reason(&self) -> Option<&'static str> {
                match self { $(Self::$evidence(evidence) => evidence.reason(),)* }
            }

            pub fn confidence(&self) -> Confidence {
                match self { $(Self::$evidence(evidence) => evidence.confidence(),)* }
            }

            pub fn words(&self, impact: &Impact) -> Words {
                match self { $(Self::$evidence(evidence) => evidence.words(impact),)* }
            }

            pub(super) fn particulars(&self) -> Particulars {
                match self { $(Self::$evidence(evidence) => evidence.particulars(),)* }
            }

            pub(super) fn variant(&self) -> &'static str {
                match self { $(Self::$evidence(evidence) => evidence.variant(),)* }
            }
        }

        /// Every rule with its cases. These are fields, and not a list of boxes, so that the
        /// compiler can inline the few instructions in which most rules decline a query.
        #[derive(Default)]
        pub(super) struct Casebooks {
            $($(pub $file: Casebook<$file::$rule>,)?)*
        }

        impl Casebooks {
            pub fn observe<const FAILED: bool>(&mut self, judged: &Judged<'_>, scene: &mut Scene<'_>) {
                $($(Casebook::<$file::$rule>::observe::<FAILED>(&mut self.$file, judged, scene);)?)*
            }

            pub fn observe_late(&mut self, judged: &Judged<'_>, latency: Duration, scene: &mut Scene<'_>) {
                $($(Casebook::<$file::$rule>::observe_late(&mut self.$file, judged, latency, scene);)?)*
            }

            pub fn observe_lookup(&mut self, lookup: &Lookup<'_>, scene: &mut Scene<'_>) {
                $($(Casebook::<$file::$rule>::observe_lookup(&mut self.$file, lookup, scene);)?)*
            }

            pub fn retract(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) {
                $($(Casebook::<$file::$rule>::retract(&mut self.$file, judged, scene);)?)*
            }

            pub fn expire(&mut self, scene: &Scene<'_>) {
                $($(Casebook::<$file::$rule>::expire(&mut self.$file, scene);)?)*
            }

            pub fn review(&mut self, scene: &mut Scene<'_>, resolved: &mut Vec<Update>) {
                $($(Casebook::<$file::$rule>::review(&mut self.$file, scene, resolved);)?)*
            }

            pub fn cases(&self) -> impl Iterator<Item = &FiledCase> {
                let mut cases = Vec::new();
                $($(cases.extend(Casebook::<$file::$rule>::cases(&self.$file));)?)*
                cases.into_iter()
            }

            pub fn cases_mut(&mut self) -> Vec<&mut FiledCase> {
                let mut cases = Vec::new();
                $($(cases.extend(Casebook::<$file::$rule>::cases_mut(&mut self.$file));)?)*
                cases
            }
        }

        /// One test for each file. It plays the file's scenarios, and compares the findings' words
        /// with the snapshot of that name.
        #[cfg(test)]
        mod scenarios_hold {
            $(#[test]
            fn $file() {
                let words = crate::testing::scenario::check(super::$file::tests::SCENARIOS);
                insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
                    insta::assert_snapshot!(stringify!($file), words);
                });
            })*
        }
    };
}

pub(super) use causes;
