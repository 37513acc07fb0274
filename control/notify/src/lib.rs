//! Sends notifications by mail and webhook.
