"""What a client asks for, in whichever protocol it has asked."""
