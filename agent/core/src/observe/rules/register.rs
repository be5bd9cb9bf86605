//! The macro that turns the list of kinds into the enums `Kind` and `Signal`.
//!
//! All that it writes is plain forwarding: a variant for each line, and for each method a `match` with
//! an arm for each line.

macro_rules! signals {
    ($($file:ident::$data:ident $(by $rule:ident)?,)*) => {
        use serde::{Deserialize, Serialize};
        use strum::{Display, EnumIter, IntoStaticStr};

        use super::impact::Impact;
        use crate::versions::Word;

        $(pub mod $file;)*

        /// The kind of an observation, without its data.
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        #[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum Kind {
            $($data,)*
        }

        impl Kind {
            pub fn severity(self) -> Severity {
                match self { $(Self::$data => $file::$data::SEVERITY,)* }
            }

            pub fn reasons(self) -> &'static [&'static str] {
                match self { $(Self::$data => $file::$data::REASONS,)* }
            }

            #[cfg(any(test, feature = "testing"))]
            pub fn scenarios(self) -> &'static [crate::testing::scenario::Scenario] {
                match self { $(Self::$data => $file::tests::SCENARIOS,)* }
            }
        }

        /// What a rule has seen.
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Signal {
            $($data($file::$data),)*
            Opaque(Opaque),
        }

        $(impl From<$file::$data> for Signal {
            fn from(data: $file::$data) -> Self {
                Self::$data(data)
            }
        })*

        impl Signal {
            pub fn kind(&self) -> Word<Kind> {
                match self {
                    $(Self::$data(_) => Kind::$data.into(),)*
                    Self::Opaque(data) => data.kind.clone(),
                }
            }

            pub fn reason(&self) -> Option<&str> {
                match self { $(Self::$data(data) => data.reason(),)* Self::Opaque(data) => data.reason() }
            }

            pub fn confidence(&self) -> Confidence {
                match self { $(Self::$data(data) => data.confidence(),)* Self::Opaque(data) => data.confidence() }
            }

            pub fn details(&self) -> Details {
                match self { $(Self::$data(data) => data.details(),)* Self::Opaque(data) => data.details() }
            }

            pub fn subject(&self, impact: &Impact) -> Subject {
                match self { $(Self::$data(data) => data.subject(impact),)* Self::Opaque(data) => data.subject(impact) }
            }

            pub fn variant(&self) -> &'static str {
                match self { $(Self::$data(data) => data.variant(),)* Self::Opaque(data) => data.variant() }
            }
        }
    };
}

pub(super) use signals;
